// NCCL's all-reduce on the tensors of ggml's CUDA backend.
#pragma once

#include <ggml-backend.h>

#include <functional>
#include <memory>

#include "backend/nccl.h"

namespace inspan {

class GgmlNccl {
public:
    // Whether the tensor is in a CUDA device's memory, and there is NCCL.
    static bool reaches(const ggml_tensor* tensor);

    // Makes the tensor's device the calling thread's, and then calls `start`.
    GgmlNccl(const ggml_tensor* tensor, const std::function<std::shared_ptr<Nccl>()>& start);

    // A DeviceSum. ggml does not expose its stream, so this waits for the backend before and for its own
    // after.
    bool operator()(ggml_backend_t backend, ggml_tensor* tensor) const;

private:
    std::shared_ptr<Nccl> nccl_;
    void* stream_ = nullptr;
};

}  // namespace inspan
