// The declarations follow cuda_runtime_api.h 13.0. Its enums are ints, and 0 is success.
#include "backend/ggml/nccl_sum.h"

#include <dlfcn.h>

#include <optional>

#include "base/error.h"

namespace inspan {
namespace {

// The CUDA runtime is the one that ggml's backend has brought with it.
template <class Signature>
Signature* runtime_function(const char* name) {
    return reinterpret_cast<Signature*>(dlsym(RTLD_DEFAULT, name));
}

void check_runtime(int status, const char* what) {
    if (status != 0)
        throw failure("{} failed: {}", what,
                      runtime_function<const char*(int)>("cudaGetErrorString")(status));
}

std::optional<int> cuda_device_of(const ggml_tensor* tensor) {
    constexpr int device_memory = 2;
    struct {
        int type;
        int device;
        std::array<void*, 16> rest;
    } attributes{};
    const auto ask = runtime_function<int(void*, const void*)>("cudaPointerGetAttributes");
    const bool found =
        ask != nullptr && ask(&attributes, tensor->data) == 0 && attributes.type == device_memory;
    return found ? std::optional(attributes.device) : std::nullopt;
}

}  // namespace

bool GgmlNccl::reaches(const ggml_tensor* tensor) {
    return Nccl::is_installed() && cuda_device_of(tensor);
}

GgmlNccl::GgmlNccl(const ggml_tensor* tensor, const std::function<std::shared_ptr<Nccl>()>& start) {
    constexpr unsigned non_blocking = 1;
    check_runtime(runtime_function<int(int)>("cudaSetDevice")(*cuda_device_of(tensor)), "cudaSetDevice");
    check_runtime(
        runtime_function<int(void**, unsigned)>("cudaStreamCreateWithFlags")(&stream_, non_blocking),
        "cudaStreamCreate");
    nccl_ = start();
}

// The worker's watchdog is the deadline here, since another rank may rightly be far behind.
bool GgmlNccl::operator()(ggml_backend_t backend, ggml_tensor* tensor) const {
    constexpr int not_ready = 600;
    static const auto query = runtime_function<int(void*)>("cudaStreamQuery");
    ggml_backend_synchronize(backend);
    nccl_->sum(tensor->data, ggml_nelements(tensor), tensor->type == GGML_TYPE_F32 ? Wire::f32 : Wire::bf16,
               stream_);
    int status = 0;
    while ((status = query(stream_)) == not_ready) nccl_->check_health();
    check_runtime(status, "NCCL's kernel");
    return true;
}

}  // namespace inspan
