// A backend's own all-reduce, which runs on the GPUs' streams with no stop at the host.
#pragma once

#include <ggml-backend.h>

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/waiting.h"

namespace inspan {

// Sums one rank's tensor over its stage, in place. If it returns false, it does so on all ranks, and no
// tensor has changed.
using DeviceSum = std::function<bool(ggml_backend_t, ggml_tensor*)>;

// The backend takes all ranks' tensors in one call, so the ranks meet here and the last one makes it.
class DeviceReducer {
public:
    // Sums the tensors in place, one on each backend. Returns false if it cannot take these.
    using Sum = std::function<bool(ggml_tensor** tensors)>;

    // The backend's own sum, or an empty function if it offers none for these devices.
    static Sum offered_by(std::span<ggml_backend_t> backends);

    DeviceReducer(size_t members, Sum sum) : sum_(std::move(sum)), tensors_(members) {}

    // Each member's DeviceSum, for the backend that it was offered by.
    bool reduce(int member, ggml_tensor* tensor);

private:
    Sum sum_;
    std::vector<ggml_tensor*> tensors_;
    std::atomic<size_t> arrived_ = 0;
    bool summed_ = false;
    Signal released_;
};

}  // namespace inspan
