// A layer's experts on the CPU. Tokens are grouped by expert, so each expert's weights are read once.
#pragma once

#include "backend/cpu/weights.h"
#include "backend/routing.h"
#include "backend/thread_pool.h"

namespace inspan {

class CpuExperts {
public:
    // Memory to work in, of the sizes that FloatMemory gives.
    struct Scratch {
        std::byte* prepared;  // for the tokens
        std::byte* grouped;   // for the visits
        float* gate;
        float* up;
    };

    CpuExperts(const Assignment& assignment, const CpuWeights& weights, ThreadPool& thread_pool,
               Scratch scratch)
        : graph_(assignment.graph),
          heartbeat_(assignment.heartbeat),
          weights_(weights),
          threads_(thread_pool),
          scratch_(scratch) {}

    void run(const RankNode& node, const float* input, std::span<const float> routes,
             std::span<float> output);

private:
    kernels::Activations inputs_of(const kernels::Matrix& matrix, Range visits) const;
    void group_inputs(const kernels::Matrix& matrix, const float* input, int64_t tokens);
    void multiply(int slice, float* output, int64_t stride);
    void gate(const RankNode& node, Range own_channels);
    void add_results(const RankNode& node, std::span<float> output);
    // Of the visit's expert, from `first` on, if it has a bias.
    void add_bias(int slice, const Visit& visit, int64_t first, std::span<float> values) const;

    const RankGraph& graph_;
    Heartbeat& heartbeat_;
    const CpuWeights& weights_;
    ThreadPool& threads_;
    const Scratch scratch_;
    std::vector<Visit> visits_;
    std::vector<Range> groups_;  // of the visits, one for each expert that has any
};

}  // namespace inspan
