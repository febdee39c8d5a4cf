// Divides a step: among the ranks of a stage whose sequences are split, or into halves that overlap.
#pragma once

#include "base/batch.h"
#include "graph/rank_graph.h"
#include "sharding/plan.h"

namespace inspan {

struct BatchPart {
    Batch own;  // with cells and slots counted from the start of the rank's arena
    // Of each member.
    std::vector<int64_t> tokens;
    std::vector<int64_t> outputs;
    std::vector<int> output_owners;  // for each of the step's outputs, in order

    const std::vector<int64_t>& counts(Rows rows) const { return rows == Rows::all ? tokens : outputs; }
};

// With one arena, every member has the whole step. Throws if a sequence straddles two.
BatchPart part_of(const Batch& batch, const Plan& plan, int member);

// The first half of the tokens, with the batch's copies, and the rest. A run may be cut between them.
std::pair<Batch, Batch> halves_of(const Batch& batch);

}  // namespace inspan
