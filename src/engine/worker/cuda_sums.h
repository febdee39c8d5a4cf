// Connects the GPUs of a stage that runs our CUDA kernels, by the best way that gives right sums.
#pragma once

#include "backend/cuda/links.h"
#include "engine/path_trial.h"

namespace inspan {

// All ranks of such a stage call this together. Null if they must exchange through the host.
std::unique_ptr<cuda::Links> connect_gpus(const PathTrial& trial, const cuda::Gpu& gpu, Endpoint& endpoint,
                                          const ModelSpec& spec, const Plan& plan);

}  // namespace inspan
