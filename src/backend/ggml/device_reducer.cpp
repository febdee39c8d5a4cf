#include "backend/ggml/device_reducer.h"

#include <cstdlib>
#include <set>

namespace inspan {
namespace {

bool call(const DeviceReducer::Sum& sum, std::vector<ggml_tensor*>& tensors) {
    // CUDA aborts on other sizes, and counts a tensor without the flag as zeros.
    if (ggml_nbytes(tensors.front()) % 16 != 0) return false;
    for (ggml_tensor* tensor : tensors) tensor->flags |= GGML_TENSOR_FLAG_COMPUTE;
    return sum(tensors.data());
}

}  // namespace

DeviceReducer::Sum DeviceReducer::offered_by(std::span<ggml_backend_t> backends) {
    std::set<ggml_backend_dev_t> devices;
    for (ggml_backend_t backend : backends) devices.insert(ggml_backend_get_device(backend));
    if (devices.size() != backends.size()) return {};
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(*devices.begin());
    const auto find = [&](const char* name) { return ggml_backend_reg_get_proc_address(registry, name); };
    const auto init = reinterpret_cast<ggml_backend_comm_init_t>(find("ggml_backend_comm_init"));
    const auto free = reinterpret_cast<ggml_backend_comm_free_t>(find("ggml_backend_comm_free"));
    const auto sum =
        reinterpret_cast<ggml_backend_comm_allreduce_tensor_t>(find("ggml_backend_comm_allreduce_tensor"));
    if (init == nullptr || free == nullptr || sum == nullptr) return {};
    // A ggml that was built with NCCL would prefer that, and there it reads and writes every tensor as
    // floats, past the end of one in bf16. NCCL is tried on its own.
    setenv("GGML_CUDA_ALLREDUCE", "internal", 1);
    // Otherwise CUDA rounds the terms to bf16.
    setenv("GGML_CUDA_AR_BF16_THRESHOLD", "0", 1);
    void* context = init(backends.data(), backends.size());
    if (context == nullptr) return {};
    return [sum, owner = std::shared_ptr<void>(context, free)](ggml_tensor** tensors) {
        return sum(owner.get(), tensors);
    };
}

bool DeviceReducer::reduce(int member, ggml_tensor* tensor) {
    const uint64_t round = released_.count();
    tensors_[member] = tensor;
    if (++arrived_ < tensors_.size()) {
        released_.wait_past(round);
    } else {
        summed_ = call(sum_, tensors_);
        arrived_ = 0;
        released_.raise();
    }
    return summed_;
}

}  // namespace inspan
