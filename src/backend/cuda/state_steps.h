// Tells the kernels of recurrent layers where each sequence's state comes from in a step, and where it goes.
#pragma once

#include <span>

#include "base/batch.h"
#include "cuda_kernels/parameters.h"

namespace inspan::cuda {

// One for each token. A run that goes on from the one just before it, as a draft token does, joins its chain.
std::vector<StateStep> state_steps(std::span<const Run> runs);

}  // namespace inspan::cuda
