// All that only a GPU can do, behind a few names. The emulator defines the same names for g++, and the
// kernels use nothing else of CUDA's but threadIdx.x, blockIdx, blockDim.x, gridDim, __syncthreads and
// __syncwarp.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#include <mma.h>

// A kernel's one argument is `p`. It runs with at most `threads`, and `blocks` of it must fit on an SM.
#define KERNEL(name, Parameters, threads, blocks) \
    extern "C" __global__ __launch_bounds__(threads, blocks) void name(const __grid_constant__ Parameters p)
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

namespace inspan::cuda {

// The block's shared memory, whose size the launch gives. It starts on a multiple of 128 bytes.
template <class Value>
DEVICE Value* shared_memory() {
    extern __shared__ __align__(128) unsigned char shared_bytes[];
    return reinterpret_cast<Value*>(shared_bytes);
}

// For a float or an int. All 32 lanes must call it together.
template <class Value>
DEVICE Value shuffle_xor(Value value, int lane_mask) {
    return __shfl_xor_sync(0xFFFFFFFF, value, lane_mask);
}

// Adds the products of four pairs of signed bytes.
DEVICE int dot_bytes(uint32_t a, uint32_t b, int sum) {
    return __dp4a(static_cast<int>(a), static_cast<int>(b), sum);
}

// Byte i of the result is the one of `high`:`low` that the low three bits of nibble i of `choice` name.
DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
    return __byte_perm(low, high, choice);
}

// Of the low 16 bits.
DEVICE float from_half(uint32_t bits) {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}

// Rounds to the nearest, ties to even.
DEVICE uint32_t to_halves(float low, float high) {
    const __half2_raw pair = __floats2half2_rn(low, high);
    return pair.x | static_cast<uint32_t>(pair.y) << 16;
}

DEVICE float from_bits(uint32_t bits) {
    return __uint_as_float(bits);
}

DEVICE uint32_t to_bits(float value) {
    return __float_as_uint(value);
}

// Of π × `half_turns`.
DEVICE void sine_and_cosine(float half_turns, float& sine, float& cosine) {
    sincospif(half_turns, &sine, &cosine);
}

DEVICE int atomic_add(int* counter, int amount) {
    return atomicAdd(counter, amount);
}

template <int bytes>
struct Builtin;
template <>
struct Builtin<1> {
    using Type = unsigned char;
};
template <>
struct Builtin<2> {
    using Type = unsigned short;
};
template <>
struct Builtin<4> {
    using Type = unsigned;
};
template <>
struct Builtin<8> {
    using Type = uint2;
};
template <>
struct Builtin<16> {
    using Type = uint4;
};

// Loads of any type that is as aligned as it is large. Weights are read once, so they should not push the
// activations out of the caches.
template <class Value>
DEVICE Value load_weights(const Value* source) {
    const auto loaded = __ldcs(reinterpret_cast<const typename Builtin<sizeof(Value)>::Type*>(source));
    Value value;
    memcpy(&value, &loaded, sizeof value);
    return value;
}

// For memory that another device writes, of which no cached copy will do.
template <class Value>
DEVICE Value load_uncached(const Value* source) {
    const auto loaded = __ldcv(reinterpret_cast<const typename Builtin<sizeof(Value)>::Type*>(source));
    Value value;
    memcpy(&value, &loaded, sizeof value);
    return value;
}

// Whoever reads the flag with read_flag also sees what this thread wrote before, and what the threads wrote
// that it has met at a barrier.
DEVICE void write_flag(uint32_t* flag, uint32_t value) {
    asm volatile("st.release.sys.global.u32 [%0], %1;" : : "l"(flag), "r"(value) : "memory");
}

// A thread that waits calls this over and over.
DEVICE uint32_t read_flag(const uint32_t* flag) {
    uint32_t value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

DEVICE uint64_t nanoseconds() {
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// Tiles of 16 × 16 values for the tensor cores. A warp holds each, in a layout that it cannot see, and all
// its lanes make each call together, with the same arguments. In memory a tile starts on a multiple of 32
// bytes, and `stride`, which counts values, is a multiple of 16 bytes.
namespace wmma = nvcuda::wmma;
using SumTile = wmma::fragment<wmma::accumulator, 16, 16, 16, float>;
using LeftTile = wmma::fragment<wmma::matrix_a, 16, 16, 16, __half, wmma::row_major>;
using RightTile = wmma::fragment<wmma::matrix_b, 16, 16, 16, __half, wmma::row_major>;
using TransposedRightTile = wmma::fragment<wmma::matrix_b, 16, 16, 16, __half, wmma::col_major>;

// For the three kinds that hold halves.
template <class Tile>
DEVICE void load_tile(Tile& tile, const uint16_t* halves, int stride) {
    wmma::load_matrix_sync(tile, reinterpret_cast<const __half*>(halves), stride);
}

DEVICE void load_tile(SumTile& tile, const float* values, int stride) {
    wmma::load_matrix_sync(tile, values, stride, wmma::mem_row_major);
}

DEVICE void store_tile(float* values, int stride, const SumTile& tile) {
    wmma::store_matrix_sync(values, tile, stride, wmma::mem_row_major);
}

DEVICE void clear_tile(SumTile& tile) {
    wmma::fill_fragment(tile, 0.0F);
}

// sum += left · right, for either kind of right tile.
template <class Right>
DEVICE void add_product(SumTile& sum, const LeftTile& left, const Right& right) {
    wmma::mma_sync(sum, left, right, sum);
}

// Value by value.
DEVICE void scale_tile(SumTile& tile, const SumTile& factors) {
    UNROLL
    for (int i = 0; i < SumTile::num_elements; ++i) tile.x[i] *= factors.x[i];
}

}  // namespace inspan::cuda
#endif
