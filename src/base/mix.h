// Random bits from a counter. The GPU's kernels use this too.
#pragma once

#include <cstdint>

namespace inspan {

// Scrambles a counter into 64 well-mixed bits (the SplitMix64 finaliser).
constexpr uint64_t mix_bits(uint64_t value) {
    value += 0x9E3779B97F4A7C15;
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
    value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
    return value ^ (value >> 31);
}

}  // namespace inspan
