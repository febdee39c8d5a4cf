// A KV pool on the host, laid out as Cache describes it, whose sequences have their pages in any order.
#pragma once

#include "arrays.h"
#include "base/range.h"

namespace inspan::cuda::test {

struct CacheShape {
    int head_size;
    int kv_heads = 1;
    bool quantised = false;
    int latent_size = 0;  // if not 0, the values are that many of the keys'
    int ring_pages = 0;

    bool is_latent() const { return latent_size > 0; }
    int value_size() const { return is_latent() ? latent_size : head_size; }
};

struct Cell {
    int plane;  // 0 for keys, 1 for values
    Place place;
    int head;
};

// It starts poisoned.
class CachePool {
public:
    // Only the pages that hold one of a sequence's `positions` exist, or else its ring.
    CachePool(CacheShape shape, const std::vector<Range>& positions, Random& random);

    Place place(int sequence, int position) const { return {position, first_pages_[sequence]}; }
    // Rounds them as ggml does.
    void write(const Cell& cell, const Floats& values);
    Floats read(const Cell& cell) const;
    void erase(const Cell& cell);

    Cache upload(Arrays& arrays) const;
    void download(const Arrays& arrays, const Cache& cache) { bytes_ = arrays.get(cache.keys); }
    std::span<const std::byte> bytes() const { return std::as_bytes(std::span(bytes_)); }

private:
    // Where a cell's values and its steps are.
    std::pair<Bytes, Bytes> offsets(const Cell& cell) const;
    int groups() const { return shape_.quantised ? shape_.head_size / group_values : 0; }
    int value_bytes() const { return shape_.head_size * (shape_.quantised ? 1 : 2); }
    Bytes head_bytes() const { return cache_page_cells * (value_bytes() + 2 * groups()); }
    Bytes page_bytes() const { return (shape_.is_latent() ? 1 : 2) * shape_.kv_heads * head_bytes(); }

    const CacheShape shape_;
    std::vector<int> first_pages_;
    std::vector<int> page_table_;
    std::vector<uint8_t> bytes_;
};

}  // namespace inspan::cuda::test
