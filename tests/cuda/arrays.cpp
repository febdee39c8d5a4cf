#include "arrays.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/range.h"

namespace inspan::cuda::test {

Floats Random::floats(int64_t count, float spread, float centre) {
    Floats values(count);
    for (float& value : values) value = centre + spread * (static_cast<float>(below(1 << 24)) * 0x1p-23F - 1);
    return values;
}

std::vector<int> Random::shuffled(int64_t count) {
    std::vector<int> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    for (int64_t i = 1; i < count; ++i) std::swap(numbers[i], numbers[below(i + 1)]);
    return numbers;
}

Floats Random::routes(int rows, int active, int experts) {
    Floats table;
    for (int row = 0; row < rows; ++row) {
        const std::vector<int> chosen = shuffled(experts);
        const Floats weights = floats(active, 0.4F, 0.5F);
        table.insert(table.end(), chosen.begin(), chosen.begin() + active);
        table.insert(table.end(), weights.begin(), weights.end());
    }
    return table;
}

Activations Arrays::activations(int64_t rows, int64_t columns) {
    const int64_t stride = round_up(columns, group_values);
    return {.floats = poisoned(rows * stride),
            .bytes = poisoned<int8_t>(rows * stride),
            .scales = poisoned<GroupScale>(rows * stride / group_values),
            .halves = poisoned<uint16_t>(rows * stride),
            .stride = static_cast<int>(stride)};
}

void* Arrays::put_bytes(std::span<const std::byte> bytes) {
    if (bytes.empty()) return nullptr;
    void* start = held_.emplace_back(Memory::Kind::device, std::ssize(bytes), "a test").at();
    std::byte* staged = pinned(std::ssize(bytes));
    std::ranges::copy(bytes, staged);
    gpu_.stream().copy(start, staged, std::ssize(bytes));
    gpu_.stream().wait();
    return start;
}

void* Arrays::poisoned_bytes(Bytes bytes) {
    void* start = held_.emplace_back(Memory::Kind::device, bytes, "a test").at();
    gpu_.stream().fill(start, poison, bytes);
    return start;
}

Bytes Arrays::bytes_from(const void* start) const {
    if (start == nullptr) return 0;
    for (const Memory& memory : held_) {
        const uintptr_t offset =
            reinterpret_cast<uintptr_t>(start) - reinterpret_cast<uintptr_t>(memory.at());
        if (offset < static_cast<uintptr_t>(memory.size())) return memory.size() - static_cast<Bytes>(offset);
    }
    throw failure("the test reads an array that it did not make");
}

void Arrays::get_bytes(const void* start, std::span<std::byte> bytes) const {
    std::byte* staged = pinned(std::ssize(bytes));
    gpu_.stream().copy(staged, start, std::ssize(bytes));
    gpu_.stream().wait();
    std::copy_n(staged, bytes.size(), bytes.begin());
}

// Pinning is slow on a real card, so all copies pass through one allocation.
std::byte* Arrays::pinned(Bytes bytes) const {
    if (bytes > pinned_.size())
        pinned_ = {Memory::Kind::pinned, std::max<Bytes>(bytes, 128 * 1024), "a test"};
    return pinned_.at<std::byte>();
}

}  // namespace inspan::cuda::test
