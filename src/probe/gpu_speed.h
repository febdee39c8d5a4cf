// Times a GPU's products, with either backend.
#pragma once

#include "backend/ggml/devices.h"
#include "topology/topology.h"

namespace inspan {

// What a backend must be able to time. Each call does one job, and waits for it.
class GpuJobs {
public:
    using Job = std::function<void()>;
    static constexpr int64_t columns = 4096;
    // Weights and activations are filled with this byte, which gives small numbers in every type.
    static constexpr uint8_t filler = 0x11;

    virtual ~GpuJobs() = default;

    virtual Job product(ggml_type type, int64_t rows, int64_t tokens) = 0;
    // Of trivial operations, each of which needs the one before.
    virtual Job chain(int length) = 0;

    // Host memory of that size, and copies of its start to and from the device.
    virtual std::span<float> pinned(Bytes bytes) = 0;
    virtual void upload(Bytes bytes) = 0;
    virtual void download(Bytes bytes) = 0;
    // From the one device's memory to the other's. Empty if the backend or the driver offers no such copy.
    virtual Job copy_to(GpuJobs& /*peer*/, Bytes /*bytes*/) { return {}; }
};

std::unique_ptr<GpuJobs> ggml_jobs(const Device& device);
std::unique_ptr<GpuJobs> cuda_jobs(const Device& device);

MeasuredSpeed measure_gpu(GpuJobs& jobs, Bytes free_bytes);

// The time of a usual request to a 4-bit model of eight billion weights, by which backends are compared. With
// `shares`, the GPU sums with others.
double usual_request_s(const MeasuredSpeed& speed, const std::string& backend, bool shares);

}  // namespace inspan
