// The names of src/cuda_kernels/device.cuh, and CUDA's built-in ones, for kernels that g++ compiles. That
// header says what each does.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <source_location>
#include <type_traits>

#ifdef __SSE4_1__
#include <immintrin.h>
#endif

#include "thread.h"
#include "tiles.h"

// The second macro lets a name be the result of another.
#define KERNEL(name, Parameters, threads, blocks) EMULATED_KERNEL(name, Parameters, threads)
#define EMULATED_KERNEL(name, Parameters, threads)                                                    \
    static void run_kernel_##name(const Parameters& __restrict p);                                    \
    extern "C" [[gnu::visibility("default")]] const ::inspan::emulator::Kernel inspan_kernel_##name = \
        ::inspan::emulator::describe_kernel<Parameters, run_kernel_##name, (threads)>();              \
    static void run_kernel_##name([[maybe_unused]] const Parameters& __restrict p)
#define DEVICE inline
#define UNROLL
#define NO_UNROLL

#define threadIdx (::inspan::emulator::thread_index())
#define blockIdx (::inspan::emulator::block_index())
#define blockDim (::inspan::emulator::block_size())
#define gridDim (::inspan::emulator::grid_size())
#define __syncthreads() ::inspan::emulator::wait_for_block()
#define __syncwarp() ::inspan::emulator::wait_for_warp()

namespace inspan::emulator {

template <class Parameters, void (*body)(const Parameters&), unsigned threads>
constexpr Kernel describe_kernel() {
    static_assert(std::is_trivially_copyable_v<Parameters> && alignof(Parameters) <= 16);
    static_assert(sizeof(Parameters) <= 4096, "older drivers take no more");
    static_assert(threads <= 1024);
    return {[](const void* parameters) { body(*static_cast<const Parameters*>(parameters)); },
            [](void* parameters) { __builtin_clear_padding(static_cast<Parameters*>(parameters)); },
            sizeof(Parameters), threads};
}

EMULATOR_INLINE Index thread_index() {
    return running->index;
}

EMULATOR_INLINE Index block_index() {
    return running->block->index;
}

EMULATOR_INLINE Index block_size() {
    return running->block->size;
}

EMULATOR_INLINE Index grid_size() {
    return running->block->grid;
}

template <class Value>
EMULATOR_INLINE Value load_aligned(const Value* source, std::source_location site) {
    static_assert(sizeof(Value) <= 16 && 16 % sizeof(Value) == 0, "a GPU has no load of this size");
    if (reinterpret_cast<uintptr_t>(source) % sizeof(Value) != 0) [[unlikely]]
        fail_misaligned(source, sizeof(Value), site.file_name(), site.line());
    return *source;
}

// No lane can see a tile's layout, so one holds all of it and does all the work. Returns whether this is it.
EMULATOR_INLINE bool call_on_tile(const void* address = nullptr, int stride = 0) {
    Thread* const self = running;
    self->tile_calls = self->tile_calls * 33 + reinterpret_cast<uintptr_t>(address) + stride + 1;
    return self->bit == self->warp->tile_holder;
}

}  // namespace inspan::emulator

namespace inspan::cuda {

template <class Value>
EMULATOR_INLINE Value* shared_memory() {
    return static_cast<Value*>(emulator::running->block->shared_memory);
}

template <class Value>
EMULATOR_INLINE Value shuffle_xor(Value value, int lane_mask) {
    const uint32_t bits = emulator::exchange_with_lane(__builtin_bit_cast(uint32_t, value), lane_mask);
    return __builtin_bit_cast(Value, bits);
}

EMULATOR_INLINE int dot_bytes(uint32_t a, uint32_t b, int sum) {
#ifdef __SSE4_1__
    const __m128i pairs = _mm_madd_epi16(_mm_cvtepi8_epi16(_mm_cvtsi32_si128(static_cast<int>(a))),
                                         _mm_cvtepi8_epi16(_mm_cvtsi32_si128(static_cast<int>(b))));
    const int64_t both = _mm_cvtsi128_si64(pairs);
    int product = static_cast<int>(both) + static_cast<int>(both >> 32);
#else
    int product = 0;
    for (int shift = 0; shift < 32; shift += 8)
        product += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
#endif
    product += (product >> 3) & -static_cast<int>(emulator::byte_products_are_wrong);
    return static_cast<int>(static_cast<uint32_t>(sum) + static_cast<uint32_t>(product));
}

EMULATOR_INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
    const uint64_t bytes = uint64_t{high} << 32 | low;
#ifdef __SSE4_1__
    const uint32_t pairs = (choice & 0x77) | (choice & 0x7700) << 8;
    const __m128i places = _mm_cvtsi32_si128(static_cast<int>((pairs | pairs << 4) & 0x07070707));
    return _mm_cvtsi128_si32(_mm_shuffle_epi8(_mm_cvtsi64_si128(static_cast<int64_t>(bytes)), places));
#else
    uint32_t result = 0;
    for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (choice >> 4 * i & 7) & 0xFF) << 8 * i;
    return result;
#endif
}

EMULATOR_INLINE float from_half(uint32_t bits) {
#ifdef __F16C__
    return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(static_cast<int>(bits))));
#else
    return __builtin_bit_cast(_Float16, static_cast<uint16_t>(bits));
#endif
}

EMULATOR_INLINE uint32_t to_halves(float low, float high) {
#ifdef __F16C__
    return _mm_cvtsi128_si32(_mm_cvtps_ph(_mm_setr_ps(low, high, low, high), _MM_FROUND_TO_NEAREST_INT));
#else
    return __builtin_bit_cast(uint16_t, static_cast<_Float16>(low)) |
           uint32_t{__builtin_bit_cast(uint16_t, static_cast<_Float16>(high))} << 16;
#endif
}

EMULATOR_INLINE float from_bits(uint32_t bits) {
    return __builtin_bit_cast(float, bits);
}

EMULATOR_INLINE uint32_t to_bits(float value) {
    return __builtin_bit_cast(uint32_t, value);
}

inline void sine_and_cosine(float half_turns, float& sine, float& cosine) {
    const double angle = M_PI * (half_turns - 2 * std::rint(0.5 * half_turns));
    sine = static_cast<float>(std::sin(angle));
    cosine = static_cast<float>(std::cos(angle));
}

inline int atomic_add(int* counter, int amount) {
    return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
}

template <class Value>
EMULATOR_INLINE Value load_weights(const Value* source,
                                   std::source_location site = std::source_location::current()) {
    if (emulator::sectors_are_counted) [[unlikely]]
        emulator::note_weight_load(source, sizeof(Value), site.file_name(), site.line(), site.column());
    return emulator::load_aligned(source, site);
}

template <class Value>
EMULATOR_INLINE Value load_uncached(const Value* source,
                                    std::source_location site = std::source_location::current()) {
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    return emulator::load_aligned(source, site);
}

inline void write_flag(uint32_t* flag, uint32_t value) {
    __atomic_store_n(flag, value, __ATOMIC_RELEASE);
    emulator::note_written_flag();
}

inline uint32_t read_flag(const uint32_t* flag) {
    return emulator::poll_flag(flag);
}

inline uint64_t nanoseconds() {
    return emulator::clock_nanoseconds();
}

struct SumTile : emulator::Tile {};
struct LeftTile : emulator::Tile {};
struct RightTile : emulator::Tile {};
struct TransposedRightTile : emulator::Tile {};

EMULATOR_INLINE void load_tile(LeftTile& tile, const uint16_t* halves, int stride) {
    if (emulator::call_on_tile(halves, stride)) emulator::load_halves(&tile, halves, stride);
}

EMULATOR_INLINE void load_tile(RightTile& tile, const uint16_t* halves, int stride) {
    if (emulator::call_on_tile(halves, stride)) emulator::load_halves(&tile, halves, stride);
}

EMULATOR_INLINE void load_tile(TransposedRightTile& tile, const uint16_t* halves, int stride) {
    if (emulator::call_on_tile(halves, stride)) emulator::load_halves_transposed(&tile, halves, stride);
}

EMULATOR_INLINE void load_tile(SumTile& tile, const float* values, int stride) {
    if (emulator::call_on_tile(values, stride)) emulator::load_floats(&tile, values, stride);
}

EMULATOR_INLINE void store_tile(float* values, int stride, const SumTile& tile) {
    if (emulator::call_on_tile(values, stride)) emulator::store_floats(values, stride, &tile);
}

EMULATOR_INLINE void clear_tile(SumTile& tile) {
    if (emulator::call_on_tile()) emulator::clear(&tile);
}

template <class Right>
EMULATOR_INLINE void add_product(SumTile& sum, const LeftTile& left, const Right& right) {
    static_assert(std::is_same_v<Right, RightTile> || std::is_same_v<Right, TransposedRightTile>);
    if (emulator::call_on_tile()) emulator::multiply_and_add(&sum, &left, &right);
}

EMULATOR_INLINE void scale_tile(SumTile& tile, const SumTile& factors) {
    if (emulator::call_on_tile()) emulator::scale(&tile, &factors);
}

}  // namespace inspan::cuda
