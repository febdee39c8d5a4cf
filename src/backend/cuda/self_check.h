// Runs a few tiny models on a GPU and on the CPU. Between them they use every weight type, every kind of
// cache and of state, and every kernel but those that need a second device.
#pragma once

#include <optional>

#include "backend/cuda/driver.h"

namespace inspan::cuda {

struct Verdict {
    std::string problem;  // "" if our kernels can be used
    Bytes free_bytes = 0;
    std::optional<Context> context;  // the one that they ran in, if they can
};

// `running` hears when the kernels begin and end. If the driver reports a fault in between, this throws.
Verdict check_gpu(const GpuInfo& info, const std::function<void(bool begins)>& running);

}  // namespace inspan::cuda
