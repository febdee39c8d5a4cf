#include "kernels/activations.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/activations.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace inspan::kernels::HWY_NAMESPACE {
namespace {

void fill(FloatBlock& block, const float* values, int64_t count) {
    for (int64_t i = 0; i < FloatBlock::size; i += lanes) {
        hn::StoreU(hn::LoadN(f32, values + i, std::max<int64_t>(count - i, 0)), f32, block.values + i);
    }
}

// Of the first two of every four bytes, and of the others.
struct PairSums {
    int32_t low;
    int32_t high;

    explicit PairSums(Ints by_lane) {
        const Ints shifts = hn::Dup128VecFromValues(i32, 1, 1, 1 << 16, 1 << 16);
        const int32_t both = hn::ReduceSum(i32, hn::Mul(by_lane, shifts));
        low = static_cast<int16_t>(both);
        high = (both - low) >> 16;
    }

    int32_t times(int32_t factor) const {
        return has_quad_dot ? factor * (low + high) : factor * high << 16 | (factor * low & 0xFFFF);
    }
};

void fill(ByteBlock32& block, const float* values, int64_t /*count*/) {
    const float step = largest_magnitude(values, ByteBlock32::size) / 127;
    const Ints first_half = round_to_bytes(values, 16, step, block.values);
    const PairSums sums(hn::Add(first_half, round_to_bytes(values + 16, 16, step, block.values + 16)));
    block.step = step;
    UNROLLED for (size_t i = 0; i < std::size(ByteBlock32::offsets); ++i) block.corrections[i] =
        sums.times(-ByteBlock32::offsets[i]);
    block.first_half_correction = PairSums(first_half).times(-16);
    block.sum = step * static_cast<float>(sums.low + sums.high);
}

constexpr int paired_place(int index) {
    return (index & ~3) | (index & 1) << 1 | (index & 2) >> 1;
}

void fill(ByteBlock256& block, const float* values, int64_t /*count*/) {
    const float step = largest_magnitude(values, ByteBlock256::size) / 127;
    block.step = step;
    for (int group = 0; group < 8; ++group) {
        int32_t whole = 0;
        for (const int half : {2 * group, 2 * group + 1}) {
            const int32_t sum =
                hn::ReduceSum(i32, round_to_bytes(values + 16 * half, 16, step, block.values + 16 * half));
            block.sums_of_16[paired_place(half)] = static_cast<int16_t>(sum);
            whole += sum;
        }
        block.sums_of_32[paired_place(group)] = static_cast<int16_t>(whole);
    }
}

template <class Block>
void prepare_as(const Activations& activations, const float* rows, int64_t stride, Range tokens) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
        const int64_t first = token - token % token_tile;
        Block* block = activations.tile<Block>(first) + (token - first);
        for (int64_t column = 0; column < activations.columns; column += Block::size) {
            fill(*block, rows + token * stride + column, activations.columns - column);
            block += activations.tile_size(first);
        }
    }
}

template <class Block>
void copy_as(const Activations& source, int64_t from, const Activations& target, int64_t to) {
    const int64_t source_first = from - from % token_tile;
    const int64_t target_first = to - to % token_tile;
    const Block* blocks = source.tile<Block>(source_first) + from % token_tile;
    Block* copies = target.tile<Block>(target_first) + to % token_tile;
    for (int64_t i = 0; i < divide_up(source.columns, Block::size); ++i)
        copies[i * target.tile_size(target_first)] = blocks[i * source.tile_size(source_first)];
}

}  // namespace

void copy_blocks(const Activations& source, int64_t from, const Activations& target, int64_t to) {
    switch (source.format) {
        case ActivationFormat::floats: return copy_as<FloatBlock>(source, from, target, to);
        case ActivationFormat::bytes_32: return copy_as<ByteBlock32>(source, from, target, to);
        case ActivationFormat::bytes_256: return copy_as<ByteBlock256>(source, from, target, to);
    }
}

void prepare_tokens(const Activations& activations, const float* rows, int64_t stride, Range tokens) {
    switch (activations.format) {
        case ActivationFormat::floats: return prepare_as<FloatBlock>(activations, rows, stride, tokens);
        case ActivationFormat::bytes_32: return prepare_as<ByteBlock32>(activations, rows, stride, tokens);
        case ActivationFormat::bytes_256: return prepare_as<ByteBlock256>(activations, rows, stride, tokens);
    }
}

}  // namespace inspan::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace inspan::kernels {

HWY_EXPORT(prepare_tokens);
HWY_EXPORT(copy_blocks);

void copy_token(const Activations& source, int64_t from, const Activations& target, int64_t to) {
    HWY_DYNAMIC_DISPATCH(copy_blocks)(source, from, target, to);
}

void prepare(const Activations& activations, const float* rows, int64_t stride, Range tokens) {
    HWY_DYNAMIC_DISPATCH(prepare_tokens)(activations, rows, stride, tokens);
}

}  // namespace inspan::kernels
#endif
