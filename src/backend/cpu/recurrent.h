// Recurrent layers on the CPU. Threads divide the channels or heads, and each takes the runs in their order.
#pragma once

#include "backend/cpu/step.h"

namespace inspan {

// For the nodes of an ops::Convolution and of an ops::DeltaRule.
void run_convolution(const CpuStep& step, ValueId id);
void run_delta_rule(const CpuStep& step, ValueId id);

}  // namespace inspan
