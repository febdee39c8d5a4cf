// A layer's experts on the CPU. Tokens are grouped by expert, so each expert's weights are read once.
#pragma once

#include "backend/cpu/weights.h"
#include "backend/routing.h"
#include "backend/thread_pool.h"

namespace inspan {

class CpuExperts {
public:
    // Memory to work in, of the sizes that RankProgram::value_sizes gives.
    struct Scratch {
        std::byte* prepared;  // for the tokens
        std::byte* grouped;   // for the visits
        float* gate;
        float* up;
    };

    CpuExperts(const Assignment& assignment, const CpuWeights& weights, ThreadPool& thread_pool,
               Scratch scratch)
        : program_(assignment.program),
          heartbeat_(assignment.heartbeat),
          weights_(weights),
          threads_(thread_pool),
          scratch_(scratch) {}

    // Does an Op::Kind::experts.
    void run(const Op& op, const float* input, std::span<const float> routes, std::span<float> output);

private:
    kernels::Activations inputs_of(const kernels::Matrix& matrix, Range visits) const;
    void group_inputs(const kernels::Matrix& matrix, const float* input, int64_t tokens);
    void multiply(int64_t slice, float* output, int64_t stride);
    void gate(const kernels::Matrix& down, Range own_channels);
    void add_results(int64_t slice, std::span<float> output);

    const RankProgram& program_;
    Heartbeat& heartbeat_;
    const CpuWeights& weights_;
    ThreadPool& threads_;
    const Scratch scratch_;
    std::vector<Visit> visits_;
    std::vector<Range> groups_;  // of the visits, one for each expert that has any
};

}  // namespace inspan
