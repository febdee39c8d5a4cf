// Each weight type, described once for all the matrix kernels: how a block's bits become values.
//
// Indices are plain arguments. The loops that give them are unrolled, so a block stays in registers.
#pragma once

#include "cuda_kernels/rows.cuh"

namespace inspan::cuda {

// 32 weights. In each half, a weight is scale × its signed byte − offset.
struct Group {
    uint32_t words[8];
    float scales[2];
    float offsets[2];

    DEVICE void set_scale(float scale, float offset = 0) {
        scales[0] = scales[1] = scale;
        offsets[0] = offsets[1] = offset;
    }
};

// One row's block, in the registers of one lane.
template <WeightType type>
struct Block {
    static constexpr int values = layout_of(type).values;
    static constexpr int bytes = layout_of(type).bytes;
    static constexpr int groups = values / group_values;
    static constexpr bool is_float = layout_of(type).is_float();
    static constexpr int in_flight = layout_of(type).in_flight();
    static constexpr bool has_offsets = true;
    static constexpr bool halves_differ = false;

    uint32_t words[bytes / chunk_bytes * 4];
    uint32_t rest[bytes % chunk_bytes / 4 + 1];

    DEVICE void load(const uint8_t* panel, int block, int row) {
        constexpr BlockLayout layout = layout_of(type);
        const uint8_t* start = panel + block * (bytes * panel_rows);
        UNROLL
        for (int i = 0; i < layout.chunks(); ++i) {
            const Chunk chunk = load_weights(reinterpret_cast<const Chunk*>(start) + i * panel_rows + row);
            UNROLL
            for (int j = 0; j < 4; ++j) words[4 * i + j] = chunk.words[j];
        }
        UNROLL
        for (int offset = 0; offset < layout.rest(); offset += 4) {
            const uint8_t* pieces = start + (layout.chunks() * chunk_bytes + offset) * panel_rows;
            const int size = layout.piece_bytes(offset);
            rest[offset / 4] = size == 4   ? load_weights(reinterpret_cast<const uint32_t*>(pieces) + row)
                               : size == 2 ? load_weights(reinterpret_cast<const uint16_t*>(pieces) + row)
                                           : load_weights(pieces + row);
        }
    }
};

DEVICE uint32_t byte_of(const uint32_t* words, int index) {
    return words[index / 4] >> 8 * (index % 4) & 0xFF;
}

// `count` bits of every byte, from bit `first` on.
DEVICE uint32_t byte_bits(uint32_t word, int first, int count) {
    return word >> first & 0x01010101U * ((1U << count) - 1);
}

// The low nibbles of 16 bytes, and then the high ones.
DEVICE Group split_nibbles(const uint32_t* words) {
    Group group;
    UNROLL
    for (int i = 0; i < 8; ++i) group.words[i] = byte_bits(words[i % 4], i / 4 * 4, 4);
    return group;
}

DEVICE Group with_fifth_bits(Group group, uint32_t bits) {
    UNROLL
    for (int i = 0; i < 8; ++i) group.words[i] |= (bits >> 4 * i & 15) * 0x02040810 & 0x10101010;
    return group;
}

// The same nibbles, as indices into a table of 16 bytes.
DEVICE Group look_up_nibbles(const uint32_t* words, const Chunk& table) {
    Group group;
    UNROLL
    for (int i = 0; i < 4; ++i) {
        uint32_t found[2];
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const uint32_t nibbles = words[i] >> 16 * half;
            found[half] = pick_bytes(pick_bytes(table.words[0], table.words[1], nibbles & 0x7777),
                                     pick_bytes(table.words[2], table.words[3], nibbles & 0x7777),
                                     0x3210 | (nibbles & 0x8888) >> 1);
        }
        group.words[i] = pick_bytes(found[0], found[1], 0x6420);
        group.words[i + 4] = pick_bytes(found[0], found[1], 0x7531);
    }
    return group;
}

DEVICE Group scaled(Group group, float scale, float offset = 0) {
    group.set_scale(scale, offset);
    return group;
}

struct F32 : Block<WeightType::F32> {
    DEVICE float value(int i) const { return from_bits(words[i]); }
};

struct F16 : Block<WeightType::F16> {
    DEVICE float value(int i) const { return from_half(words[i / 2] >> 16 * (i % 2)); }
};

struct BF16 : Block<WeightType::BF16> {
    DEVICE float value(int i) const { return from_bits(words[i / 2] >> 16 * (i % 2) << 16); }
};

struct Q4_0 : Block<WeightType::Q4_0> {
    DEVICE Group group(int /*index*/) const {
        return scaled(split_nibbles(words), from_half(rest[0]), 8 * from_half(rest[0]));
    }
};

struct Q4_1 : Block<WeightType::Q4_1> {
    DEVICE Group group(int /*index*/) const {
        return scaled(split_nibbles(words), from_half(rest[0]), -from_half(rest[0] >> 16));
    }
};

struct Q5_0 : Block<WeightType::Q5_0> {
    DEVICE Group group(int /*index*/) const {
        return scaled(with_fifth_bits(split_nibbles(words), rest[0] >> 16 | rest[1] << 16),
                      from_half(rest[0]), 16 * from_half(rest[0]));
    }
};

struct Q5_1 : Block<WeightType::Q5_1> {
    DEVICE Group group(int /*index*/) const {
        return scaled(with_fifth_bits(split_nibbles(words), rest[1]), from_half(rest[0]),
                      -from_half(rest[0] >> 16));
    }
};

struct Q8_0 : Block<WeightType::Q8_0> {
    static constexpr bool has_offsets = false;

    DEVICE Group group(int /*index*/) const {
        Group result;
        UNROLL
        for (int i = 0; i < 8; ++i) result.words[i] = words[i];
        return scaled(result, from_half(rest[0]));
    }
};

// −127, −104, −83, −65, −49, −35, −22, −10, 1, 13, 25, 38, 53, 69, 89, 113
DEVICE Chunk nonlinear_levels() {
    return {{0xBFAD9881, 0xF6EADDCF, 0x26190D01, 0x71594535}};
}

struct IQ4_NL : Block<WeightType::IQ4_NL> {
    static constexpr bool has_offsets = false;

    DEVICE Group group(int /*index*/) const {
        return scaled(look_up_nibbles(words, nonlinear_levels()), from_half(rest[0]));
    }
};

// A step, two high bits of each group's scale, four low bits of each, and the nibbles.
struct IQ4_XS : Block<WeightType::IQ4_XS> {
    static constexpr bool has_offsets = false;

    DEVICE Group group(int index) const {
        const int scale =
            static_cast<int>((rest[1] >> 4 * index & 15) | (rest[0] >> (16 + 2 * index) & 3) << 4);
        return scaled(look_up_nibbles(words + 4 * index, nonlinear_levels()),
                      from_half(rest[0]) * static_cast<float>(scale - 32));
    }
};

// Twice the values of E2M1, so scales are halved.
DEVICE Chunk doubled_fp4_levels() {
    return {{0x03020100, 0x0C080604, 0xFDFEFF00, 0xF4F8FAFC}};
}

// The scale is 2^(exponent − 127).
struct MXFP4 : Block<WeightType::MXFP4> {
    static constexpr bool has_offsets = false;

    DEVICE Group group(int /*index*/) const {
        return scaled(look_up_nibbles(words, doubled_fp4_levels()),
                      from_bits(rest[0] < 2 ? 0x00200000U << rest[0] : (rest[0] - 1) << 23));
    }
};

// Each 16 weights have an E4M3 scale, and eight bytes whose low nibbles come first.
struct NVFP4 : Block<WeightType::NVFP4> {
    static constexpr bool has_offsets = false;
    static constexpr bool halves_differ = true;

    DEVICE Group group(int index) const {
        const Group found = look_up_nibbles(words + 4 * index, doubled_fp4_levels());
        Group result{};
        UNROLL
        for (int i = 0; i < 8; ++i) result.words[i] = found.words[i / 4 * 2 + i % 2 + i / 2 % 2 * 4];
        UNROLL
        for (int half = 0; half < 2; ++half) {
            // As a half, the same exponent and fraction mean 2⁻⁸ of the value. ggml reads the NaN as 0.
            const uint32_t bits = byte_of(rest, 2 * index + half) & 0x7F;
            result.scales[half] = bits == 0x7F ? 0 : 128 * from_half(bits << 7);
        }
        return result;
    }
};

// A nibble of scale and one of offset for each 16 weights, 64 bytes of weights, and the two steps.
struct Q2_K : Block<WeightType::Q2_K> {
    static constexpr bool halves_differ = true;

    DEVICE Group group(int index) const {
        Group result;
        UNROLL
        for (int i = 0; i < 8; ++i)
            result.words[i] = byte_bits(words[4 + index / 4 * 8 + i], 2 * (index % 4), 2);
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const uint32_t both = byte_of(words, 2 * index + half);
            result.scales[half] = from_half(rest[0]) * static_cast<float>(both & 15);
            result.offsets[half] = from_half(rest[0] >> 16) * static_cast<float>(both >> 4);
        }
        return result;
    }
};

// 32 bytes of high bits, 64 of low pairs, a 6-bit scale for each 16 weights, and the step.
struct Q3_K : Block<WeightType::Q3_K> {
    static constexpr bool halves_differ = true;

    DEVICE Group group(int index) const {
        Group result;
        UNROLL
        for (int i = 0; i < 8; ++i) {
            result.words[i] = byte_bits(words[8 + index / 4 * 8 + i], 2 * (index % 4), 2) |
                              byte_bits(words[i], index, 1) << 2;
        }
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const int which = 2 * index + half;
            const uint32_t scale = (byte_of(rest, which % 8) >> which / 8 * 4 & 15) |
                                   (byte_of(rest, 8 + which % 4) >> which / 4 * 2 & 3) << 4;
            result.scales[half] = from_half(rest[3]) * static_cast<float>(static_cast<int>(scale) - 32);
            result.offsets[half] = 4 * result.scales[half];
        }
        return result;
    }
};

// Two steps, and a 6-bit scale and offset for each group. The first four have a byte each; the others have a
// nibble, and the top two bits of those bytes.
DEVICE Group with_six_bit_scales(const Group& group, const uint32_t* header, int index) {
    float factors[2];
    UNROLL
    for (int kind = 0; kind < 2; ++kind) {
        const uint32_t own = header[1 + kind];
        const uint32_t four =
            index < 4 ? byte_bits(own, 0, 6) : byte_bits(header[3], 4 * kind, 4) | byte_bits(own, 6, 2) << 4;
        factors[kind] = from_half(header[0] >> 16 * kind) * static_cast<float>(byte_of(&four, index % 4));
    }
    return scaled(group, factors[0], factors[1]);
}

struct Q4_K : Block<WeightType::Q4_K> {
    DEVICE Group group(int index) const {
        Group result;
        UNROLL
        for (int i = 0; i < 8; ++i)
            result.words[i] = byte_bits(words[4 + index / 2 * 8 + i], 4 * (index % 2), 4);
        return with_six_bit_scales(result, words, index);
    }
};

// Likewise, with 32 bytes of fifth bits before the nibbles.
struct Q5_K : Block<WeightType::Q5_K> {
    DEVICE Group group(int index) const {
        Group result;
        UNROLL
        for (int i = 0; i < 8; ++i) {
            result.words[i] = byte_bits(words[12 + index / 2 * 8 + i], 4 * (index % 2), 4) |
                              byte_bits(words[4 + i], index, 1) << 4;
        }
        return with_six_bit_scales(result, words, index);
    }
};

// 128 bytes of nibbles, 64 of high pairs, a signed scale for each 16 weights, and the step.
struct Q6_K : Block<WeightType::Q6_K> {
    static constexpr bool has_offsets = false;
    static constexpr bool halves_differ = true;

    // A weight is its six bits − 32. At the top of a byte, with the highest flipped, they are four times
    // that.
    DEVICE Group group(int index) const {
        Group result{};
        UNROLL
        for (int i = 0; i < 8; ++i) {
            const uint32_t low = byte_bits(words[index / 4 * 16 + index % 2 * 8 + i], index % 4 / 2 * 4, 4);
            const uint32_t high = byte_bits(words[32 + index / 4 * 8 + i] ^ 0xAAAAAAAA, 2 * (index % 4), 2);
            result.words[i] = low << 2 | high << 6;
        }
        UNROLL
        for (int half = 0; half < 2; ++half)
            result.scales[half] =
                from_half(rest[0]) / 4 * signed_byte(words[48 + index / 2], index % 2 * 2 + half);
        return result;
    }
};

// Writes one group of a block as 32 halves.
template <class Type>
DEVICE void widen_group(const Type& block, int index, uint16_t* output, float scale = 1) {
    float values[group_values];
    if constexpr (Type::is_float) {
        UNROLL
        for (int i = 0; i < group_values; ++i) values[i] = block.value(i);
    } else {
        const Group group = block.group(index);
        UNROLL
        for (int i = 0; i < group_values; ++i)
            values[i] = group.scales[i / 16] * signed_byte(group.words[i / 4], i % 4) - group.offsets[i / 16];
    }
    UNROLL
    for (int i = 0; i < 4; ++i) {
        Chunk chunk;
        UNROLL
        for (int j = 0; j < 4; ++j)
            chunk.words[j] = to_halves(scale * values[8 * i + 2 * j], scale * values[8 * i + 2 * j + 1]);
        reinterpret_cast<Chunk*>(output)[i] = chunk;
    }
}

// A row of a matrix, of whose blocks a lane takes one part among several. The lanes of a warp take the parts
// from `warp_part` on.
struct RowPart {
    const uint8_t* matrix;
    int row;
    int columns;  // padded
    int parts;
    int warp_part;
    int lane_part;  // counted from that
};

template <class Type, class Use>
DEVICE void for_each_group_of(const RowPart& own, Use& use) {
    const int blocks = own.columns / Type::values;
    const uint8_t* panel = own.matrix + int64_t{own.row / panel_rows} * blocks * (Type::bytes * panel_rows);
    NO_UNROLL
    for (int start = own.warp_part * Type::in_flight; start < blocks; start += own.parts * Type::in_flight) {
        const int first = start + own.lane_part * Type::in_flight;
        Type loaded[Type::in_flight];
        UNROLL
        for (int i = 0; i < Type::in_flight; ++i)
            loaded[i].load(panel, smaller(first + i, blocks - 1), own.row % panel_rows);
        // Or the compiler may put off some of these loads until their use.
        __syncwarp();
        UNROLL
        for (int ahead = 0; ahead < Type::in_flight * Type::groups; ++ahead) {
            // A row cannot end within a block. But with no branch there, the compiler would load the
            // activations of all its groups at once, and spill.
            const bool may_end = Type::groups == 1 || ahead % Use::groups_at_once == 0;
            if (may_end && first * Type::values + ahead * group_values >= own.columns) break;
            use(loaded[ahead / Type::groups], ahead % Type::groups, first * Type::values, ahead);
        }
    }
}

// Calls use(block, the group's index in it, a column, how many groups after that it starts). The last is a
// constant once the loops are unrolled, and so becomes the offset of a load.
template <class Use>
DEVICE void for_each_group(WeightType type, const RowPart& own, Use& use) {
    switch (type) {
#define INSPAN_CASE(name, number) \
    case WeightType::name: return for_each_group_of<name>(own, use);
        INSPAN_WEIGHT_TYPES(INSPAN_CASE)
#undef INSPAN_CASE
    }
}

}  // namespace inspan::cuda
