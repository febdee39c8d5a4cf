// Runs a rank's graph on a GPU through ggml.
#pragma once

#include <memory>

#include "backend/executor.h"
#include "backend/ggml/device_reducer.h"

namespace inspan {

// Each sum is empty, or declines a size, where host memory is best.
struct GgmlSums {
    DeviceSum of_steps;
    DeviceSum of_halves;
    // Large terms and their sums leave the device as bf16. The rank must then hold all the experts.
    bool narrows = false;
};

// Loads the weights, and checks that the largest step fits and that the device can run all of it. `stage` has
// the rank's place among those that it sums with, and their number.
std::unique_ptr<Executor> make_gpu_executor(const Assignment& assignment, ggml_backend_t backend,
                                            GgmlSums sums, std::pair<int, int> stage = {0, 1});

}  // namespace inspan
