// RoPE on the CPU. The angles of a step's tokens are worked out once for all layers that turn alike.
#pragma once

#include <map>

#include "backend/executor.h"

namespace inspan {

class CpuRope {
public:
    explicit CpuRope(const RankGraph& graph);

    void begin(const Batch& batch);
    // Turns the heads in one token's row.
    void turn(const ops::Rope& rope, int64_t token, std::span<float> row) const;

private:
    // For each token, its cosines and signed sines, as kernels::rotate takes them.
    std::map<const Rotation*, std::vector<float>> angles_;
    std::vector<int64_t> positions_;
};

}  // namespace inspan
