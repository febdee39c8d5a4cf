#include "kernels/matrix.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/instruction_set.h"

namespace inspan::kernels {
namespace {

bool is_float(ggml_type type) {
    return type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_BF16;
}

// Q5_0 keeps the fifth bit of value i in bit i. The kernel wants it in the byte that the value will
// occupy: bit 8 × (i mod 4) + i / 4.
uint32_t regroup_fifth_bits(uint32_t bits) {
    uint32_t result = 0;
    for (int quad = 0; quad < 8; ++quad)
        result |= ((bits >> 4 * quad & 0xF) * 0x00204081 & 0x01010101) << quad;
    return result;
}

using BlockWords = std::array<uint32_t, 52>;

// After four words of scales, Q5_K has eight of fifth bits, and in both types two groups share eight words of
// nibbles. The kernel wants each group laid out as a block of Q4_0 or Q5_0, so that its reads come evenly.
template <bool has_fifth_bits>
BlockWords reorder_nibbles(const BlockWords& given) {
    BlockWords words = given;
    uint32_t* next = &words[4];
    for (int group = 0; group < 8; ++group) {
        if constexpr (has_fifth_bits) {
            uint32_t bits = 0;
            for (int quad = 0; quad < 8; ++quad) bits |= (given[4 + quad] >> group & 0x01010101) << quad;
            *next++ = bits;
        }
        const uint32_t* shared = &given[(has_fifth_bits ? 12 : 4) + group / 2 * 8];
        const auto quad = [&](int index) { return shared[index] >> group % 2 * 4 & 0x0F0F0F0F; };
        for (int i = 0; i < 4; ++i) *next++ = quad(i) | quad(4 + i) << 4;
    }
    return words;
}

// Q6_K has nibbles, then top bits, then scales. The kernel wants the scales first, and then three words for
// every four quads: each has one quad, and in its top two bits a third of the fourth.
BlockWords reorder_q6_k(const BlockWords& given) {
    const auto quad = [&](int index) {
        const int half = index / 32, part = index / 8 % 4, place = index % 8;
        return (given[16 * half + part % 2 * 8 + place] >> part / 2 * 4 & 0x0F0F0F0F) |
               (given[32 + 8 * half + place] >> 2 * part & 0x03030303) << 4;
    };
    BlockWords words;
    std::copy_n(&given[48], 4, words.begin());
    for (int four = 0; four < 16; ++four) {
        const uint32_t last = quad(4 * four + 3);
        for (int i = 0; i < 3; ++i)
            words[4 + 3 * four + i] = quad(4 * four + i) | (last >> 2 * i & 0x03030303) << 6;
    }
    return words;
}

// Copies `count` items, leaving room after each for the other rows of the strip.
template <class Item>
void spread(const void* source, int64_t count, int64_t lane, int64_t lanes, std::byte* strip) {
    for (int64_t i = 0; i < count; ++i) {
        std::memcpy(strip + (i * lanes + lane) * sizeof(Item),
                    static_cast<const std::byte*>(source) + i * sizeof(Item), sizeof(Item));
    }
}

// A block of NVFP4 has four steps and then 64 values. The kernel takes it as two, and need not know that the
// step 0x7F, which is no number, counts as 0.
void pack_nvfp4(const Matrix& matrix, const std::byte* row, std::byte* strip, int64_t lane, int64_t lanes) {
    for (int64_t half = 0; half < matrix.columns / 32; ++half, strip += 18 * lanes) {
        const std::byte* block = row + half / 2 * 36;
        std::byte steps[2];
        std::replace_copy(block + half % 2 * 2, block + half % 2 * 2 + 2, steps, std::byte{0x7F},
                          std::byte{0});
        spread<uint16_t>(steps, 1, lane, lanes, strip);
        spread<uint32_t>(block + 4 + half % 2 * 16, 4, lane, lanes, strip + 2 * lanes);
    }
}

// A block's step, where it does not fill a word, comes first.
void pack_blocks(const Matrix& matrix, const std::byte* row, std::byte* strip, int64_t lane, int64_t lanes) {
    const auto block_bytes = static_cast<int64_t>(ggml_type_size(matrix.type));
    const int64_t step_bytes = block_bytes % 4;
    const bool step_leads = matrix.type != GGML_TYPE_Q3_K && matrix.type != GGML_TYPE_Q6_K;
    BlockWords words{};
    for (const std::byte* end = row + matrix.row_bytes(); row < end;
         row += block_bytes, strip += block_bytes * lanes) {
        spread<uint8_t>(row, step_bytes % 2, lane, lanes, strip);
        spread<uint16_t>(row + (step_leads ? 0 : block_bytes - 2), step_bytes / 2, lane, lanes, strip);
        std::memcpy(words.data(), row + (step_leads ? step_bytes : 0), block_bytes - step_bytes);
        if (matrix.type == GGML_TYPE_Q5_0) words[0] = regroup_fifth_bits(words[0]);
        if (matrix.type == GGML_TYPE_Q5_1) words[1] = regroup_fifth_bits(words[1]);
        if (matrix.type == GGML_TYPE_Q4_K) words = reorder_nibbles<false>(words);
        if (matrix.type == GGML_TYPE_Q5_K) words = reorder_nibbles<true>(words);
        if (matrix.type == GGML_TYPE_Q6_K) words = reorder_q6_k(words);
        spread<uint32_t>(words.data(), block_bytes / 4, lane, lanes, strip + step_bytes * lanes);
    }
}

}  // namespace

bool has_fast_kernel(ggml_type type) {
    return is_float(type) || Matrix{type}.activation_format() != ActivationFormat::floats;
}

Bytes Matrix::row_bytes() const {
    return static_cast<Bytes>(
        ggml_row_size(type, is_float(type) ? round_up(columns, FloatBlock::size) : columns));
}

ActivationFormat Matrix::activation_format() const {
    switch (type) {
        case GGML_TYPE_Q4_0:
        case GGML_TYPE_Q4_1:
        case GGML_TYPE_Q5_0:
        case GGML_TYPE_Q5_1:
        case GGML_TYPE_Q8_0:
        case GGML_TYPE_IQ4_NL:
        case GGML_TYPE_MXFP4:
        case GGML_TYPE_NVFP4: return ActivationFormat::bytes_32;
        case GGML_TYPE_Q2_K:
        case GGML_TYPE_Q3_K:
        case GGML_TYPE_Q4_K:
        case GGML_TYPE_Q5_K:
        case GGML_TYPE_Q6_K:
        case GGML_TYPE_IQ1_S:
        case GGML_TYPE_IQ1_M:
        case GGML_TYPE_IQ2_XXS:
        case GGML_TYPE_IQ2_XS:
        case GGML_TYPE_IQ2_S:
        case GGML_TYPE_IQ3_XXS:
        case GGML_TYPE_IQ3_S:
        case GGML_TYPE_IQ4_XS: return ActivationFormat::bytes_256;
        default: return ActivationFormat::floats;
    }
}

void pack_rows(const Matrix& matrix, Range rows, const std::byte* source) {
    const int64_t lanes = rows_in_strip();
    const size_t source_bytes = ggml_row_size(matrix.type, matrix.columns);
    for (int64_t row = rows.begin; row < rows.end; ++row, source += source_bytes) {
        const int64_t lane = row % lanes;
        std::byte* strip = matrix.data + (row - lane) * matrix.row_bytes();
        if (matrix.type == GGML_TYPE_F32) {
            spread<uint32_t>(source, matrix.columns, lane, lanes, strip);
        } else if (is_float(matrix.type)) {
            spread<uint16_t>(source, matrix.columns, lane, lanes, strip);
        } else if (matrix.type == GGML_TYPE_NVFP4) {
            pack_nvfp4(matrix, source, strip, lane, lanes);
        } else if (has_fast_kernel(matrix.type)) {
            pack_blocks(matrix, source, strip, lane, lanes);
        } else {
            std::memcpy(matrix.data + row * source_bytes, source, source_bytes);
        }
    }
}

}  // namespace inspan::kernels
