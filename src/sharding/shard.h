// From a model's graph to one rank's. These passes are the same for every family, backend and the planner.
#pragma once

#include "graph/rank_graph.h"
#include "sharding/plan.h"

namespace inspan {

// Takes the stage's layers, slices their weights, puts in a collective wherever an operation cannot take its
// input as it is, and drops the rows whose logits nobody wants.
RankGraph shard(const ModelSpec& spec, const Plan& plan, int rank);

}  // namespace inspan
