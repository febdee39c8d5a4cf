// The operations on the CPU that take each row by itself.
#pragma once

#include "backend/cpu/rope.h"
#include "backend/cpu/step.h"

namespace inspan {

// Throws if the node's operation is not one of them.
std::function<void()> row_job(const CpuStep& step, const CpuRope& rope, ValueId id);

}  // namespace inspan
