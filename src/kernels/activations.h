// The input of a matrix product, rounded and laid out for the kernel that will read it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/range.h"
#include "base/units.h"

namespace inspan::kernels {

enum class ActivationFormat { floats, bytes_32, bytes_256 };

struct FloatBlock {
    static constexpr int size = 16;
    float values[size];
};

// Weights are stored unsigned, as value + offset, so each product needs −offset × the sum of the bytes.
// Without VNNI a correction is two of 16 bits: for the first two of every four values, and for the others.
struct ByteBlock32 {
    static constexpr int size = 32;
    static constexpr int32_t offsets[] = {0, 8, 16, 128};
    int8_t values[size];
    float step;
    int32_t corrections[std::size(offsets)];
    int32_t first_half_correction;  // for an offset of 16
    float sum;                      // step × the sum of the bytes
};

// Every four sums are in the order 0 2 1 3, which pairs them with the even and odd bytes of a word.
struct ByteBlock256 {
    static constexpr int size = 256;
    int8_t values[size];
    int16_t sums_of_16[16];
    int16_t sums_of_32[8];
    float step;
};

// A kernel works on this many tokens for each weight that it unpacks.
constexpr int64_t token_tile = 32;

// A view of blocks in the order [tile][block][token of the tile], so that a kernel reads straight on.
struct Activations {
    ActivationFormat format;
    int64_t tokens;
    int64_t columns;
    std::byte* data;

    int64_t tile_size(int64_t first_token) const { return std::min(token_tile, tokens - first_token); }

    template <class Block>
    Block* tile(int64_t first_token) const {
        return reinterpret_cast<Block*>(data) + first_token * divide_up(columns, Block::size);
    }
};

// Enough for any format.
constexpr Bytes activations_bytes(int64_t tokens, int64_t columns) {
    return tokens * round_up(columns, FloatBlock::size) * Bytes{sizeof(float)};
}

// Fills in the given tokens from `rows`, where each of all the tokens starts `stride` after the one before.
void prepare(const Activations& activations, const float* rows, int64_t stride, Range tokens);

inline void prepare(const Activations& activations, const float* rows, Range tokens) {
    prepare(activations, rows, activations.columns, tokens);
}

// Between two that have the same format and columns. It is much quicker than preparing the token again.
void copy_token(const Activations& source, int64_t from, const Activations& target, int64_t to);

}  // namespace inspan::kernels
