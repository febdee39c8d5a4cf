// What stays on a GPU for the life of a rank: its weights, its KV pool, and the room that steps work in.
#pragma once

#include "backend/cuda/wide_products.h"
#include "backend/executor.h"
#include "sharding/cuda_memory.h"

namespace inspan::cuda {

// Lays out rows of a file's type as whole panels, with zeros where rows or columns are missing.
void repack(ggml_type type, const std::byte* rows, int64_t count, int64_t columns, uint8_t* panels);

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
