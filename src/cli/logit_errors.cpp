#include "cli/logit_errors.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace inspan {
namespace {

// A router reads the same stream as the output head, so its logits are off by at most about the same
// fraction: the root of a row's error. Rounding bridges a margin of this many such deviations, and no more.
constexpr double bridged_deviations = 3;

// A row of zeros has an error of 1, and an unrelated one of 2. Another choice of experts stays nearer.
constexpr double most_excused_error = 0.7;

bool is_explained_by_tie(const ExcusedRow& row, double rounding_error) {
    return row.error <= most_excused_error && row.margin <= bridged_deviations * std::sqrt(rounding_error);
}

}  // namespace

LogitErrors compare_logits(const Logits& actual, const ReferenceLogits& reference, double limit) {
    if (actual.empty() || actual.size() != reference.rows.size())
        throw failure("{} rows of logits came back, and {} were expected", actual.size(),
                      reference.rows.size());
    std::vector<ExcusedRow> rows(actual.size());
    for (int64_t i = 0; i < std::ssize(rows); ++i)
        rows[i] = {i, relative_error(actual[i], reference.rows[i]), reference.margins.at(i)};
    std::ranges::sort(rows, {}, &ExcusedRow::error);

    // The worst row that counts is the first, from the middle on, above which every row is excused.
    auto worst = rows.begin() + std::ssize(rows) / 2;
    const auto is_excused = [&](const ExcusedRow& row) {
        return row.error > std::max(limit, worst->error) && is_explained_by_tie(row, worst->error);
    };
    while (!std::all_of(worst + 1, rows.end(), is_excused)) ++worst;
    LogitErrors errors{worst->error, {worst + 1, rows.end()}};
    std::ranges::sort(errors.excused, {}, &ExcusedRow::row);
    return errors;
}

}  // namespace inspan
