// Small kernels, right and wrong, that test the emulator.
#include "cuda_kernels/device.cuh"
#include "parameters.h"

namespace inspan::cuda {

struct alignas(16) Quad {
    uint32_t words[4];
};

DEVICE int* integers(const Trial& p) {
    return static_cast<int*>(p.output);
}

DEVICE int warp_sum(int value) {
    UNROLL
    for (int mask = 16; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
    return value;
}

KERNEL(fill, Trial, 256, 1) {
    integers(p)[blockIdx.x * blockDim.x + threadIdx.x] = p.number;
}

// Each thread writes its own place into the slot that it draws.
KERNEL(take_turns, Trial, 64, 1) {
    const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    integers(p)[1 + atomic_add(integers(p), 1)] = block * blockDim.x + threadIdx.x;
}

// Adds up the indices of the first `number` threads. The others return at once.
KERNEL(sum_indices, Trial, 1024, 1) {
    if (static_cast<int>(threadIdx.x) >= p.number) return;
    int* const parts = shared_memory<int>();
    const int part = warp_sum(threadIdx.x);
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = part;
    __syncthreads();
    if (threadIdx.x != 0) return;
    integers(p)[blockIdx.x] = 0;
    for (int warp = 0; warp < (p.number + 31) / 32; ++warp) integers(p)[blockIdx.x] += parts[warp];
}

KERNEL(reverse_twice, Trial, 256, 1) {
    int* const values = shared_memory<int>();
    int value = threadIdx.x;
    for (int round = 0; round < 2; ++round) {
        values[threadIdx.x] = value + 1000;
        __syncthreads();
        value = values[blockDim.x - 1 - threadIdx.x];
        __syncthreads();
    }
    integers(p)[threadIdx.x] = value;
}

KERNEL(rotate_lanes, Trial, 32, 1) {
    shared_memory<int>()[threadIdx.x] = threadIdx.x;
    if (p.number != 0) __syncwarp();
    integers(p)[threadIdx.x] = shared_memory<int>()[(threadIdx.x + 1) % 32];
}

KERNEL(diverge, Trial, 32, 1) {
    if (threadIdx.x < 16) {
        __syncwarp();
    } else {
        __syncthreads();
    }
}

KERNEL(arithmetic, Trial, 32, 1) {
    if (threadIdx.x != 0) return;
    const auto* const words = static_cast<const uint32_t*>(p.input);
    float sine, cosine;
    sine_and_cosine(1000001.5F, sine, cosine);
    integers(p)[0] = dot_bytes(words[0], words[1], 7);
    integers(p)[1] = pick_bytes(words[0], words[1], words[2]);
    integers(p)[2] = to_halves(from_bits(words[3]), from_bits(words[4]));
    integers(p)[3] = to_bits(from_half(words[5]));
    integers(p)[4] = to_bits(sine);
}

// The output starts with factors, and ends with factors × (left · right) + left · rightᵀ. `number` is the
// stride.
KERNEL(multiply_tiles, Trial, 32, 1) {
    SumTile sum, factors;
    LeftTile left;
    RightTile right;
    TransposedRightTile transposed;
    load_tile(factors, static_cast<float*>(p.output), 16);
    load_tile(left, static_cast<const uint16_t*>(p.input), p.number);
    load_tile(right, static_cast<const uint16_t*>(p.second_input), p.number);
    load_tile(transposed, static_cast<const uint16_t*>(p.second_input), p.number);
    clear_tile(sum);
    add_product(sum, left, right);
    scale_tile(sum, factors);
    add_product(sum, left, transposed);
    store_tile(static_cast<float*>(p.output), 16, sum);
}

KERNEL(tile_in_one_lane, Trial, 32, 1) {
    SumTile sum;
    if (threadIdx.x == 0) clear_tile(sum);
}

KERNEL(load_quad, Trial, 32, 1) {
    const Quad quad = *static_cast<const Quad*>(p.input);
    integers(p)[threadIdx.x] = quad.words[0] + quad.words[3];
}

KERNEL(store_quad, Trial, 32, 1) {
    *static_cast<Quad*>(p.output) = *static_cast<const Quad*>(p.input);
}

KERNEL(touch_shared, Trial, 32, 1) {
    integers(p)[threadIdx.x] = shared_memory<int>()[p.number];
    __syncwarp();
    shared_memory<int>()[p.number] = 1;
}

// Lanes are `number` quads apart.
KERNEL(load_strided, Trial, 64, 1) {
    int sum = 0;
    for (int round = 0; round < 4; ++round)
        sum +=
            load_weights(static_cast<const Quad*>(p.input) + (round * 64 + threadIdx.x) * p.number).words[0];
    integers(p)[threadIdx.x] = sum;
}

// Block b posts `number` in its mailbox, which `input` is, and waits for block b of the other rank. A mailbox
// is a flag and a value. It gives 0 if the other has not come in two seconds.
KERNEL(meet, Trial, 512, 1) {
    uint32_t* const own = static_cast<uint32_t*>(const_cast<void*>(p.input)) + 2 * blockIdx.x;
    const uint32_t* const other = static_cast<const uint32_t*>(p.second_input) + 2 * blockIdx.x;
    if (threadIdx.x == 100) own[1] = p.number;
    __syncthreads();
    if (threadIdx.x == 0) {
        write_flag(own, 1);
        const uint64_t deadline = nanoseconds() + 2'000'000'000;
        while (read_flag(other) != 1 && nanoseconds() < deadline) continue;
    }
    __syncthreads();
    if (threadIdx.x == 200) integers(p)[blockIdx.x] = load_uncached(other + 1);
}

// A warp for each row of `number` quads of bytes.
KERNEL(multiply_rows, Trial, 128, 1) {
    const int row = blockIdx.x * 4 + threadIdx.x / 32;
    int sum = 0;
    for (int i = threadIdx.x % 32; i < p.number; i += 32) {
        const Quad weights = load_weights(static_cast<const Quad*>(p.input) + row * p.number + i);
        const Quad values = static_cast<const Quad*>(p.second_input)[i];
        UNROLL
        for (int word = 0; word < 4; ++word) sum = dot_bytes(weights.words[word], values.words[word], sum);
    }
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) integers(p)[row] = sum;
}

}  // namespace inspan::cuda
