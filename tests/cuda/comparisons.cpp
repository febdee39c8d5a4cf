#include "comparisons.h"

#include <ggml.h>
#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <mutex>
#include <numbers>
#include <numeric>

#include "base/relative_error.h"

namespace inspan::cuda::test {
namespace {

struct WorstError {
    double error = 0;
    double limit = 0;
};

std::mutex worst_errors_mutex;
std::map<std::string_view, WorstError> worst_errors;

void note_error(const Limit& limit, double error) {
    const std::lock_guard lock(worst_errors_mutex);
    WorstError& worst = worst_errors[limit.name];
    worst = {std::max(worst.error, error), limit.most};
}

bool has_values(const Table& rows, int64_t row) {
    return row < std::ssize(rows) && !rows[row].empty();
}

bool are_rounded_to_halves(std::span<const float> values, std::span<const uint16_t> halves) {
    return std::ranges::equal(values, halves, [](float value, uint16_t half) {
        return ggml_fp32_to_fp16(value * half_scale) == half;
    });
}

bool are_rounded_to_bytes(std::span<const float> values, std::span<const int8_t> bytes,
                          const GroupScale& scale) {
    float largest = 0;
    std::array<float, 2> sums{};
    for (int i = 0; i < group_values; ++i) {
        if (!(std::abs(scale.step * bytes[i] - values[i]) <= 0.5001F * scale.step)) return false;
        largest = std::max(largest, std::abs(values[i]));
        sums[i / (group_values / 2)] += bytes[i];
    }
    return std::abs(127 * scale.step - largest) <= 1e-6F * largest &&
           scale.sum == scale.step * (sums[0] + sums[1]) && scale.half_sums[0] == scale.step * sums[0] &&
           scale.half_sums[1] == scale.step * sums[1];
}

}  // namespace

Table rows_of(const Floats& values, int64_t width) {
    Table rows;
    for (auto start = values.begin(); start != values.end(); start += width)
        rows.emplace_back(start, start + width);
    return rows;
}

Table padded_rows(Table rows, int lead, int stride) {
    for (Floats& row : rows) {
        if (row.empty()) continue;
        row.insert(row.begin(), lead, 0);
        row.resize(stride);
    }
    return rows;
}

bool is_poisoned(std::span<const std::byte> bytes) {
    return std::ranges::count(bytes, std::byte{poison}) == std::ssize(bytes);
}

void expect_rows(const Floats& actual, int64_t width, const Table& expected, const Limit& limit) {
    ASSERT_GE(std::ssize(actual), width * std::ssize(expected));
    for (int64_t row = 0; row < std::ssize(actual) / width; ++row) {
        const auto values = std::span(actual).subspan(row * width, width);
        if (!has_values(expected, row)) {
            ASSERT_TRUE(is_poisoned(std::as_bytes(values))) << "row " << row << " should not be written";
            continue;
        }
        const double error = relative_error(values, expected[row]);
        ASSERT_LE(error, limit.most) << limit.name << ", row " << row;
        note_error(limit, error);
    }
}

void expect_activations(const Arrays& arrays, const Activations& actual, const Table& expected,
                        const Limit& limit, int lead) {
    const Floats floats = arrays.get(actual.floats);
    const std::vector<uint16_t> halves = arrays.get(actual.halves);
    const std::vector<int8_t> bytes = arrays.get(actual.bytes);
    const std::vector<GroupScale> scales = arrays.get(actual.scales);
    expect_rows(floats, actual.stride, padded_rows(expected, lead, actual.stride), limit);
    for (int64_t group = 0; group < std::ssize(scales); ++group) {
        const auto own = [&](const auto& all) {
            return std::span(all).subspan(group * group_values, group_values);
        };
        const int64_t row = group * group_values / actual.stride;
        if (has_values(expected, row)) {
            ASSERT_TRUE(are_rounded_to_halves(own(floats), own(halves))) << "row " << row;
            ASSERT_TRUE(are_rounded_to_bytes(own(floats), own(bytes), scales[group])) << "row " << row;
        } else {
            ASSERT_TRUE(is_poisoned(std::as_bytes(own(halves))) && is_poisoned(std::as_bytes(own(bytes))) &&
                        is_poisoned(std::as_bytes(std::span(&scales[group], 1))))
                << "row " << row << " should not be written";
        }
    }
}

Floats values_of_halves(const Arrays& arrays, const Activations& activations) {
    const std::vector<uint16_t> halves = arrays.get(activations.halves);
    Floats values(halves.size());
    for (size_t i = 0; i < values.size(); ++i) values[i] = ggml_fp16_to_fp32(halves[i]) / half_scale;
    return values;
}

Floats values_of_bytes(const Arrays& arrays, const Activations& activations) {
    const std::vector<int8_t> bytes = arrays.get(activations.bytes);
    const std::vector<GroupScale> scales = arrays.get(activations.scales);
    Floats values(bytes.size());
    for (size_t i = 0; i < values.size(); ++i) values[i] = scales[i / group_values].step * bytes[i];
    return values;
}

double sigmoid_of(double logit) {
    return 1 / (1 + std::exp(-logit));
}

float gated_value(const Gating& gating, double gate, double up) {
    const double limit = gating.limit, cut = std::min(gate, limit);
    const double angle = std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * std::pow(gate, 3));
    const std::array kinds{gate * sigmoid_of(gate) * up, gate * (1 + std::tanh(angle)) / 2 * up,
                           sigmoid_of(gate) * up,
                           cut * sigmoid_of(1.702 * cut) * (std::clamp(up, -limit, limit) + 1)};
    return static_cast<float>(kinds.at(static_cast<size_t>(gating.kind)));
}

void normalize(std::span<float> values, double epsilon) {
    double squares = 0;
    for (const double value : values) squares += value * value;
    for (float& value : values)
        value = static_cast<float>(value / std::sqrt(squares / values.size() + epsilon));
}

void print_worst_errors() {
    for (const auto& [name, worst] : worst_errors)
        fmt::print("worst error of {}: {:.1e}, against {:.0e}\n", name, worst.error, worst.limit);
}

}  // namespace inspan::cuda::test
