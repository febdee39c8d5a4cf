#include "cache_pool.h"

#include <cstring>

#include "formats/quant.h"

namespace inspan::cuda::test {
namespace {

// ggml's Q8_0 has each step before its bytes.
constexpr int q8_block_bytes = 2 + group_values;

}  // namespace

CachePool::CachePool(CacheShape shape, const std::vector<Range>& positions, Random& random) : shape_(shape) {
    const auto pages_of = [&](Range own) {
        return shape.ring_pages > 0 ? Range{0, shape.ring_pages} : own.units(cache_page_cells);
    };
    int64_t count = 0;
    for (const Range own : positions) count += pages_of(own).size();
    // The one that is left over stands for all that do not exist.
    std::vector<int> pages = random.shuffled(count + 1);
    bytes_.assign((count + 1) * page_bytes(), poison);
    for (const Range own : positions) {
        first_pages_.push_back(static_cast<int>(page_table_.size()));
        const Range used = pages_of(own);
        page_table_.insert(page_table_.end(), used.begin, pages.front());
        for (int64_t i = 0; i < used.size(); ++i) page_table_.push_back(pages[count--]);
    }
}

std::pair<Bytes, Bytes> CachePool::offsets(const Cell& cell) const {
    const int position = cell.place.position, first_page = cell.place.first_page;
    const int page = position / cache_page_cells;
    const Bytes start =
        page_table_.at(first_page + (shape_.ring_pages > 0 ? page % shape_.ring_pages : page)) *
            page_bytes() +
        (cell.plane * shape_.kv_heads + cell.head) * head_bytes();
    const int index = position % cache_page_cells;
    return {start + index * value_bytes(), start + cache_page_cells * value_bytes() + 2 * index * groups()};
}

void CachePool::write(const Cell& cell, const Floats& values) {
    const auto [start, steps] = offsets(cell);
    if (!shape_.quantised)
        return encode_rows(GGML_TYPE_F16, values, shape_.head_size,
                           reinterpret_cast<std::byte*>(&bytes_[start]));
    std::vector<std::byte> blocks(groups() * q8_block_bytes);
    encode_rows(GGML_TYPE_Q8_0, values, shape_.head_size, blocks.data());
    for (int i = 0; i < groups(); ++i) {
        std::memcpy(&bytes_[steps + 2 * i], &blocks[i * q8_block_bytes], 2);
        std::memcpy(&bytes_[start + i * group_values], &blocks[i * q8_block_bytes + 2], group_values);
    }
}

Floats CachePool::read(const Cell& cell) const {
    const auto [start, steps] = offsets(cell);
    std::vector<std::byte> blocks(groups() * q8_block_bytes);
    for (int i = 0; i < groups(); ++i) {
        std::memcpy(&blocks[i * q8_block_bytes], &bytes_[steps + 2 * i], 2);
        std::memcpy(&blocks[i * q8_block_bytes + 2], &bytes_[start + i * group_values], group_values);
    }
    Floats values(shape_.head_size);
    decode_rows(shape_.quantised ? GGML_TYPE_Q8_0 : GGML_TYPE_F16,
                shape_.quantised ? blocks.data() : &bytes()[start], values);
    return values;
}

void CachePool::erase(const Cell& cell) {
    const auto [start, steps] = offsets(cell);
    std::fill_n(bytes_.begin() + start, value_bytes(), poison);
    std::fill_n(bytes_.begin() + steps, 2 * groups(), poison);
}

Cache CachePool::upload(Arrays& arrays) const {
    uint8_t* keys = arrays.put(bytes_);
    return {keys,
            shape_.is_latent() ? nullptr : keys + page_bytes() / 2,
            page_bytes(),
            arrays.put(page_table_),
            shape_.head_size,
            shape_.quantised,
            shape_.ring_pages};
}

}  // namespace inspan::cuda::test
