// Compares what kernels have written with what they should have, row by row.
#pragma once

#include <array>
#include <string_view>

#include "arrays.h"
#include "base/error.h"
#include "base/range.h"

namespace inspan::cuda::test {

// On a row's squared error over its squares, as in relative_error.
struct Limit {
    std::string_view name;
    double most;
};

// For a few operations on floats.
constexpr Limit float_limit{"floats", 2e-13};

// A row with no values must still be poisoned, as must all after the last.
using Table = std::vector<Floats>;

Table rows_of(const Floats& values, int64_t width);
// Puts `lead` zeros before each row that has values, and zeros after it up to `stride`.
Table padded_rows(Table rows, int lead, int stride);

bool is_poisoned(std::span<const std::byte> bytes);
void expect_rows(const Floats& actual, int64_t width, const Table& expected, const Limit& limit);
// The floats must be within the limit, and the other forms must be those floats, rounded.
void expect_activations(const Arrays& arrays, const Activations& actual, const Table& expected,
                        const Limit& limit, int lead = 0);

// The values that two of the forms stand for.
Floats values_of_halves(const Arrays& arrays, const Activations& activations);
Floats values_of_bytes(const Arrays& arrays, const Activations& activations);

// One of each kind. The limit cuts a good part of the tests' values.
constexpr std::array<Gating, 4> gatings{{{Gating::Kind::silu},
                                         {Gating::Kind::gelu},
                                         {Gating::Kind::sigmoid},
                                         {Gating::Kind::clamped_silu, 0.4F}}};

double sigmoid_of(double logit);
float gated_value(const Gating& gating, double gate, double up);
// An RMS norm, with no weight.
void normalize(std::span<float> values, double epsilon);

// Of the rows that were within their limits.
void print_worst_errors();

}  // namespace inspan::cuda::test
