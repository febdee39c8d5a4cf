// Runs a rank's graph on processor cores with inspan's own kernels.
#pragma once

#include <memory>

#include "backend/executor.h"

namespace inspan {

// Loads the weights. Call it on the thread that will use it, so that memory is local to its cores.
std::unique_ptr<Executor> make_cpu_executor(const Assignment& assignment, int threads,
                                            std::span<const int> processors = {});

}  // namespace inspan
