// What stays on a GPU for the life of a rank: its weights, its KV pool, and the room that steps work in.
#pragma once

#include "cuda/cublas.h"
#include "cuda/gpu.h"
#include "exec/executor.h"
#include "plan/cuda_memory.h"

namespace inspan::cuda {

// Lays out rows of a file's type as whole panels, with zeros where rows or columns are missing.
void repack(ggml_type type, const std::byte* rows, int64_t count, int64_t columns, uint8_t* panels);

// Products of many rows: each matrix is widened, a slab at a time, and cuBLAS multiplies by it.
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

class Resident {
public:
    Resident(const Assignment& assignment, const Gpu& gpu);

    const Assignment assignment;
    const Gpu& gpu;
    const std::array<Bytes, buffer_count> sizes;
    const float rope_magnitude;

    // For those that the halves of a step share.
    const Memory& buffer(Buffer which) const { return buffers_[static_cast<size_t>(which)]; }
    const WideProducts& wide_products() const { return *wide_products_; }

    const float* vector(int64_t slice) const { return weights_.at<float>(offsets_[slice]); }
    Matrix matrix(int64_t slice) const;
    Cache cache(int64_t layer) const;
    void copy_cells(const CellCopy& copy) const;

private:
    Bytes page_bytes() const { return page_cells * assignment.program.kv_bytes_per_cell(); }
    void load_weights();

    std::vector<Bytes> offsets_;
    Memory weights_;
    Memory pool_;  // [page][layer][keys and values][head], so that pages move with one copy
    std::array<Memory, buffer_count> buffers_;
    std::optional<WideProducts> wide_products_;
};

// Each pair's, as StoreHeads takes them.
std::vector<uint64_t> rope_frequencies(const ModelConfig& config);

// Copies from ordinary memory, and waits.
void upload(const Stream& stream, void* target, std::span<const std::byte> bytes);

}  // namespace inspan::cuda
