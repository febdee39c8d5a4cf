// The devices of this host: GPUs, and sets of processor cores.
#pragma once

#include <ggml-cpp.h>

#include <string>
#include <vector>

#include "base/backends.h"
#include "base/json.h"

namespace inspan {

struct Device {
    std::string name;  // "CUDA0", "Vulkan1", "cpu0"
    std::string description;
    Bytes free_bytes = 0;
    std::vector<int> processors;  // empty for a GPU
    int threads = 0;
    std::string id;  // a GPU's PCI address, if its driver tells
    int host = 0;    // its place in --hosts
    std::string host_name;
    std::string backend = backends::cpu;
    bool may_use_ggml = false;   // in place of our own kernels, if a probe finds it faster
    bool is_integrated = false;  // a GPU whose memory is its host's
    Bytes host_free_bytes = 0;

    bool is_cpu() const { return !processors.empty(); }
    bool uses_host_memory() const { return is_cpu() || is_integrated; }
    std::string label() const { return host_name.empty() ? name : host_name + ":" + name; }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Device, name, description, free_bytes, processors, threads, id, host,
                                   host_name, backend, may_use_ggml, is_integrated, host_free_bytes)

// Finds GPUs through ggml. An engine that has other backends too overrides these.
class GpuFinder {
public:
    virtual ~GpuFinder() = default;

    // Those that are used unless others are named.
    virtual std::vector<Device> all();
    virtual Device named(const std::string& name);
    virtual std::vector<std::string> names();
};

// Resolves a list such as "cpu:2" or "CUDA0,cpu". An empty one means every GPU, or, if there is none,
// `default_cpus` CPU devices. With `threads` 0, a CPU device has one thread for each of its cores.
// Naming a GPU starts its driver, which holds GPU memory, so only workers call this.
std::vector<Device> find_devices(const std::string& list, int default_cpus, int threads, GpuFinder& gpus);
std::vector<Device> find_devices(const std::string& list, int default_cpus, int threads);

// What this host, or its container, can give without swapping.
Bytes available_memory();

// With ggml.
ggml_backend_ptr open_gpu(const Device& device);

// Keeps the calling thread, and the threads that it starts, on the device's cores.
void bind_thread(const Device& device);

}  // namespace inspan
