// What an operation on the CPU works with during a step.
#pragma once

#include "backend/cpu/state.h"
#include "backend/cpu/weights.h"

namespace inspan {

struct CpuStep {
    const RankGraph& graph;
    const CpuWeights& weights;
    const CpuState& state;
    ThreadPool& threads;
    Heartbeat& heartbeat;
    const RowCounts& counts;
    std::vector<float*> values;
    const Batch* batch = nullptr;

    int64_t rows(ValueId value) const { return counts[graph[value].rows]; }
    float* row(ValueId value, int64_t index = 0) const { return values[value] + index * graph[value].width; }
    std::span<float> all(ValueId value) const {
        return {values[value], static_cast<size_t>(rows(value) * graph[value].width)};
    }
};

}  // namespace inspan
