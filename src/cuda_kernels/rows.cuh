// What kernels do to rows of floats, four values for each thread.
#pragma once

#include "cuda_kernels/device.cuh"
#include "cuda_kernels/parameters.h"

namespace inspan::cuda {

struct alignas(16) Chunk {
    uint32_t words[4];
};

struct alignas(8) WordPair {
    uint32_t words[2];
};

struct alignas(16) Quad {
    float values[4];
};

DEVICE int own_thread() {
    return static_cast<int>(threadIdx.x);
}

DEVICE int own_lane() {
    return own_thread() % warp_lanes;
}

DEVICE int own_warp() {
    return own_thread() / warp_lanes;
}

DEVICE int block_threads() {
    return static_cast<int>(blockDim.x);
}

template <class Value>
DEVICE Value smaller(Value a, Value b) {
    return a < b ? a : b;
}

template <class Value>
DEVICE Value larger(Value a, Value b) {
    return a < b ? b : a;
}

DEVICE int padded(int count, int multiple) {
    return (count + multiple - 1) / multiple * multiple;
}

// Over each run of `lanes` neighbours, a power of two.
template <class Value>
DEVICE Value lane_sum(Value value, int lanes) {
    for (int distance = lanes / 2; distance > 0; distance /= 2) value += shuffle_xor(value, distance);
    return value;
}

template <class Value>
DEVICE Value lane_max(Value value, int lanes) {
    for (int distance = lanes / 2; distance > 0; distance /= 2)
        value = larger(value, shuffle_xor(value, distance));
    return value;
}

// Ordered as the magnitudes are, with a NaN above all. Rounding to bytes would otherwise hide one.
DEVICE int magnitude_bits(float value) {
    return static_cast<int>(to_bits(value) & 0x7FFFFFFF);
}

// The largest magnitude in the group that this lane and seven neighbours hold.
DEVICE float group_magnitude(const Quad& quad) {
    int bits = 0;
    UNROLL
    for (int i = 0; i < 4; ++i) bits = larger(bits, magnitude_bits(quad.values[i]));
    return from_bits(lane_max(bits, group_values / 4));
}

DEVICE uint32_t round_to_bytes(const Quad& quad, float step) {
    const float inverse = step > 1e-30F ? 1 / step : 0;
    uint32_t word = 0;
    UNROLL
    for (int i = 0; i < 4; ++i)
        word |= (static_cast<uint32_t>(static_cast<int>(rintf(quad.values[i] * inverse))) & 0xFF) << 8 * i;
    return word;
}

// Through the bits of 2²³ + 128 + the byte, since a conversion runs at an eighth of the rate.
DEVICE float signed_byte(uint32_t word, int index) {
    return from_bits(pick_bytes(word ^ 0x80808080, 0x4B000000, 0x7650 + index)) - 8388736.0F;
}

DEVICE bool is_whole_quad(const float* row, int column, int width) {
    return column >= 0 && column + 4 <= width &&
           reinterpret_cast<uintptr_t>(row + column) % sizeof(Quad) == 0;
}

// Zeros outside the row.
DEVICE Quad load_quad(const float* row, int column, int width) {
    if (is_whole_quad(row, column, width)) return *reinterpret_cast<const Quad*>(row + column);
    Quad quad;
    UNROLL
    for (int i = 0; i < 4; ++i) quad.values[i] = column + i >= 0 && column + i < width ? row[column + i] : 0;
    return quad;
}

DEVICE void store_quad(float* row, int column, int width, const Quad& quad) {
    if (is_whole_quad(row, column, width)) {
        *reinterpret_cast<Quad*>(row + column) = quad;
        return;
    }
    UNROLL
    for (int i = 0; i < 4; ++i) {
        if (column + i < width) row[column + i] = quad.values[i];
    }
}

DEVICE void add_quad(Quad& sum, const Quad& term, float weight = 1) {
    UNROLL
    for (int i = 0; i < 4; ++i) sum.values[i] += weight * term.values[i];
}

DEVICE void apply_gate(Quad& gate, const Quad& up) {
    UNROLL
    for (int i = 0; i < 4; ++i) gate.values[i] *= up.values[i] / (1 + expf(-gate.values[i]));
}

// All lanes of a warp call this together, and each eight hold one group. Those that are not `live`, or are
// past the row's end, store nothing.
DEVICE void store_activations(const Activations& output, int64_t row, int column, const Quad& quad,
                              bool live = true) {
    live = live && column < output.stride;
    const int64_t index = row * output.stride + column;
    const float* values = quad.values;
    if (live && output.floats != nullptr) *reinterpret_cast<Quad*>(output.floats + index) = quad;
    if (live && output.halves != nullptr) {
        *reinterpret_cast<WordPair*>(output.halves +
                                     index) = {{to_halves(half_scale * values[0], half_scale * values[1]),
                                                to_halves(half_scale * values[2], half_scale * values[3])}};
    }
    if (output.bytes == nullptr) return;
    const float step = group_magnitude(quad) / 127;
    const uint32_t word = round_to_bytes(quad, step);
    const int own_half = lane_sum(dot_bytes(word, 0x01010101, 0), 4);
    const int other_half = shuffle_xor(own_half, 4);
    if (!live) return;
    *reinterpret_cast<uint32_t*>(output.bytes + index) = word;
    if (column % group_values != 0) return;
    output.scales[index / group_values] = {
        step,
        step * static_cast<float>(own_half + other_half),
        {step * static_cast<float>(own_half), step * static_cast<float>(other_half)}};
}

// In a grid of (rows, parts of a row).
DEVICE int own_column() {
    return 4 * (static_cast<int>(blockIdx.y) * block_threads() + own_thread());
}

KERNEL(prepare, Prepare, row_threads, 8) {
    const int64_t row = blockIdx.x;
    if (row >= int64_t{*p.rows} * p.rows_per_token) return;
    const int column = own_column();
    Quad quad = load_quad(p.source + row * p.source_stride, column - p.lead, p.width);
    if (p.up != nullptr) apply_gate(quad, load_quad(p.up + row * p.source_stride, column - p.lead, p.width));
    store_activations(p.output, row, column, quad);
}

KERNEL(add_bias, AddBias, row_threads, 8) {
    float* row = p.values + int64_t{blockIdx.x} * p.width;
    Quad quad = load_quad(row, own_column(), p.width);
    add_quad(quad, load_quad(p.bias, own_column(), p.width));
    store_quad(row, own_column(), p.width, quad);
}

}  // namespace inspan::cuda
