// Reads a rank's slices from the model file in small pieces, so that loading needs no extra memory.
#pragma once

#include <functional>
#include <vector>

#include "backend/executor.h"

namespace inspan {

// Takes rows of one of a slice's matrices, counted from the first that is held, in the slice's type.
using RowSink = std::function<void(int64_t matrix, Range rows, const std::byte* data)>;

void read_matrices(const Assignment& assignment, const Slice& slice, const RowSink& take);

std::vector<float> read_vector(const Assignment& assignment, const Slice& slice);

}  // namespace inspan
