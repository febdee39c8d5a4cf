// The GPUs that tests use. They stay open, because a sanitizer takes long over each load of the kernels.
#pragma once

#include "backend/cuda/gpu.h"

namespace inspan::cuda::test {

// Each of these makes its GPU the calling thread's.

// Each member of a stage has its own stream, also where they share a card.
const Gpu& gpu_of(int ordinal, int member);

inline const Gpu& first_gpu() {
    return gpu_of(0, 0);
}

// The first card, passed off as another, so that any card runs the launches that we choose for these.
const Gpu& small_gpu();  // one multiprocessor, Turing's shared memory, and no GeForce
const Gpu& large_geforce();

void close_gpus();

}  // namespace inspan::cuda::test
