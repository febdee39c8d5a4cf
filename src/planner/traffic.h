// What routing does on average, if tokens choose their experts at random.
#pragma once

#include "graph/routing.h"

namespace inspan {

// The chance that a token chooses at least one of `held` neighbouring experts.
double visit_chance(const Routing& experts, int64_t held);

// The largest of `ranks` random loads with this mean, as a multiple of the mean.
double imbalance(double mean, int ranks);

}  // namespace inspan
