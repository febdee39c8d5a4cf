// Seeded numbers, cheap enough to draw for every warp.
#pragma once

#include <cstdint>

namespace inspan::emulator {

// SplitMix64.
struct Random {
    uint64_t state = 0;

    uint64_t next() {
        uint64_t value = state += 0x9E3779B97F4A7C15;
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
        value = (value ^ value >> 27) * 0x94D049BB133111EB;
        return value ^ value >> 31;
    }

    uint32_t below(uint32_t limit) { return (next() >> 32) * limit >> 32; }
};

}  // namespace inspan::emulator
