// The inputs and outputs of one launch: seeded values, and their copies on a GPU.
#pragma once

#include <span>
#include <vector>

#include "base/mix.h"
#include "gpus.h"

namespace inspan::cuda::test {

using Floats = std::vector<float>;

// Gives the same values with any standard library.
class Random {
public:
    explicit Random(uint64_t seed) : state_(mix_bits(seed)) {}

    int below(int64_t end) { return static_cast<int>(mix_bits(++state_) % end); }
    // From centre − spread to centre + spread.
    Floats floats(int64_t count, float spread = 1, float centre = 0);
    // The numbers below `count`.
    std::vector<int> shuffled(int64_t count);
    // Rows of a Routes table, with different experts in each.
    Floats routes(int rows, int active, int experts);

private:
    uint64_t state_;
};

// Fills all that no kernel should read or write. As floats and as halves it is a NaN.
constexpr uint8_t poison = 0xFF;

// Each array is an allocation of its exact size, so that a sanitizer sees an access beyond it.
class Arrays {
public:
    explicit Arrays(const Gpu& gpu) : gpu_(gpu) {}

    // Null if there are no values.
    template <class Value>
    Value* put(const std::vector<Value>& values) {
        return static_cast<Value*>(put_bytes(std::as_bytes(std::span(values))));
    }
    const int* count(int value) { return put(std::vector{value}); }

    template <class Value = float>
    Value* poisoned(int64_t count) {
        return static_cast<Value*>(poisoned_bytes(count * Bytes{sizeof(Value)}));
    }
    // Poisoned, and in every form.
    Activations activations(int64_t rows, int64_t columns);

    // From `start` to the end of its array, once the stream has ended.
    template <class Value>
    std::vector<Value> get(const Value* start) const {
        std::vector<Value> values(bytes_from(start) / sizeof(Value));
        get_bytes(start, std::as_writable_bytes(std::span(values)));
        return values;
    }

private:
    void* put_bytes(std::span<const std::byte> bytes);
    void* poisoned_bytes(Bytes bytes);
    Bytes bytes_from(const void* start) const;
    void get_bytes(const void* start, std::span<std::byte> bytes) const;
    std::byte* pinned(Bytes bytes) const;

    const Gpu& gpu_;
    mutable Memory pinned_;
    std::vector<Memory> held_;
};

}  // namespace inspan::cuda::test
