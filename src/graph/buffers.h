// Gives values that are never alive at once the same memory.
#pragma once

#include <span>
#include <vector>

#include "base/units.h"

namespace inspan {

// Times count nodes or launches. What is read for the last time at one is still there while that one writes.
struct Lifetime {
    Bytes bytes = 0;  // 0 for what needs no memory
    int first = 0;
    int last = 0;
    int takes_over = -1;  // an earlier one, whose memory it gets if that one ends where it starts
};

struct Buffers {
    std::vector<int> homes;      // for each lifetime, its buffer, or −1
    std::vector<Bytes> offsets;  // of each buffer, and then of their end

    Bytes offset(size_t lifetime) const { return offsets[homes[lifetime]]; }
    Bytes size(size_t buffer) const { return offsets[buffer + 1] - offsets[buffer]; }
    size_t count() const { return offsets.size() - 1; }
    Bytes bytes() const { return offsets.back(); }
};

// Offsets are multiples of 256.
Buffers assign_buffers(std::span<const Lifetime> lifetimes);

}  // namespace inspan
