// Judges every row of logits against a reference, and excuses only what a tie in routing explains.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/relative_error.h"

namespace inspan {

// A row for each of a sequence's last tokens.
using Logits = std::vector<std::vector<float>>;

struct ReferenceLogits {
    Logits rows;
    // For each row, the least routing_margin of its token in any layer. Infinite in a dense model.
    std::vector<double> margins;
};

struct ExcusedRow {
    int64_t row = 0;
    double error = 0;
    double margin = 0;
};

struct LogitErrors {
    double worst = 0;  // of the rows that are not excused
    std::vector<ExcusedRow> excused;
};

// Rounding can send a token to another expert, and that throws its row far. So a row beyond `limit` is
// excused if the rounding that the other rows show can bridge its margin, and the row still resembles the
// reference. Fewer than half are ever excused. With no limit, `worst` is the least that the rows meet.
LogitErrors compare_logits(const Logits& actual, const ReferenceLogits& reference, double limit = 0);

}  // namespace inspan
