// Products of many rows: each matrix is widened, a slab at a time, and cuBLAS multiplies by it.
#pragma once

#include "backend/cuda/cublas.h"
#include "backend/cuda/gpu.h"
#include "sharding/cuda_memory.h"

namespace inspan::cuda {

class WideProducts {
public:
    WideProducts(const Gpu& gpu, const Memory& slab, const Memory& workspace);

    bool takes(int64_t rows) const { return cublas_ && rows >= least_cublas_rows; }
    // GeForce cards sum in halves at twice the rate. That rounds about as much as the 8-bit activations of
    // smaller steps do, so it is only for quantised weights.
    bool sums_in_halves(WeightType type) const;
    void multiply(const Matrix& matrix, const Activations& input, int64_t rows) const;

private:
    const Gpu& gpu_;
    const Memory& slab_;
    std::optional<Cublas> cublas_;
};

}  // namespace inspan::cuda
