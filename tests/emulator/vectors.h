// The widest vector of floats that the machine has, and halves widened in bulk.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace inspan::emulator {

#if defined(__AVX512F__)
constexpr int vector_size = 16;
#elif defined(__AVX__)
constexpr int vector_size = 8;
#else
constexpr int vector_size = 4;
#endif

using Vector [[gnu::vector_size(vector_size * sizeof(float))]] = float;

inline Vector load_vector(const float* values) {
    Vector vector;
    std::memcpy(&vector, values, sizeof vector);
    return vector;
}

inline void store_vector(float* values, Vector vector) {
    std::memcpy(values, &vector, sizeof vector);
}

inline void widen(float* values, const uint16_t* halves, size_t count) {
    size_t done = 0;
#ifdef __F16C__
    for (; done + 8 <= count; done += 8) {
        const __m128i eight = _mm_loadu_si128(reinterpret_cast<const __m128i*>(halves + done));
        _mm256_storeu_ps(values + done, _mm256_cvtph_ps(eight));
    }
#endif
    for (; done < count; ++done) values[done] = __builtin_bit_cast(_Float16, halves[done]);
}

}  // namespace inspan::emulator
