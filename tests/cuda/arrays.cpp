#include "arrays.h"

#include <cstring>
#include <numeric>

#include "base/error.h"
#include "cuda/resident.h"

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
    upload(gpu_.stream(), start, bytes);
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
    const Memory pinned(Memory::Kind::pinned, std::ssize(bytes), "a test");
    gpu_.stream().copy(pinned.at(), start, pinned.size());
    gpu_.stream().wait();
    std::copy_n(pinned.at<std::byte>(), bytes.size(), bytes.begin());
}

Gpu first_gpu() {
    return Gpu(list_gpus().at(0));
}

}  // namespace inspan::cuda::test
