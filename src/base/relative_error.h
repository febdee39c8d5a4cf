// How far computed values are from their reference.
#pragma once

#include <cmath>
#include <span>

#include "base/error.h"

namespace inspan {

// Squared error over squared reference. Infinite if a value is not a number.
inline double relative_error(std::span<const float> actual, std::span<const float> expected) {
    if (actual.size() != expected.size())
        throw failure("{} values came back, and {} were expected", actual.size(), expected.size());
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
        error += std::pow(double{actual[i]} - expected[i], 2);
        size += std::pow(double{expected[i]}, 2);
    }
    return error == 0 ? 0 : std::isnan(error / size) ? INFINITY : error / size;
}

}  // namespace inspan
