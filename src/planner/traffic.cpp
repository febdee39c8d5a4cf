#include "planner/traffic.h"

#include <algorithm>
#include <cmath>

namespace inspan {

double visit_chance(const Routing& experts, int64_t held) {
    // Experts that lie within one group can be chosen only if it is, and then from a smaller pool.
    const int64_t group = experts.count / experts.groups;
    const int64_t pool =
        experts.is_grouped() && held <= group ? group * experts.active_groups : experts.count;
    double missed = 1;
    for (int64_t i = 0; i < experts.active; ++i)
        missed *= static_cast<double>(std::max<int64_t>(pool - held - i, 0)) / static_cast<double>(pool - i);
    return (1 - missed) * static_cast<double>(pool) / static_cast<double>(experts.count);
}

double imbalance(double mean, int ranks) {
    return std::min<double>(ranks, 1 + std::sqrt(std::log(ranks) / mean));
}

}  // namespace inspan
