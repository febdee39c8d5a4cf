// Attention on the CPU: storing a step's keys and values, and sharing its queries among the threads.
#pragma once

#include "backend/cpu/step.h"

namespace inspan {

// For the node of an ops::Attention.
void run_attention(const CpuStep& step, ValueId id);

}  // namespace inspan
