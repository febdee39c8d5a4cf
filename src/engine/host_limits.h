// What the cache in host memory holds under a plan.
#pragma once

#include "sched/limits.h"
#include "sharding/plan.h"

namespace inspan {

// For a replica that may keep `bytes` on all its ranks together.
HostLimits host_limits(const ModelSpec& spec, const Plan& plan, Bytes bytes);

}  // namespace inspan
