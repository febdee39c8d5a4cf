// Routing and experts as ggml nodes. docs/experts.md lists what each needs on CUDA.
#pragma once

#include "backend/ggml/memory.h"

namespace inspan {

// Both are [token][active expert].
struct RouteNodes {
    ggml_tensor* experts = nullptr;
    ggml_tensor* weights = nullptr;
};

// `bias` may be null.
RouteNodes route_nodes(ggml_context* context, const ExpertConfig& experts, ggml_tensor* logits,
                       ggml_tensor* bias);

// In the form of Value::routes.
ggml_tensor* join_routes(ggml_context* context, const RouteNodes& routes);

// [row][choice][width]: each row of `input` through each of its `chosen` experts, for an Op::Kind::experts.
// A row must not choose one expert twice.
ggml_tensor* expert_results(ggml_context* context, const RankProgram& program, const GpuMemory& memory,
                            const Op& op, ggml_tensor* input, ggml_tensor* chosen);

// [token][width], from results of [token][choice][width] and weights of [token][choice].
ggml_tensor* mix_results(ggml_context* context, ggml_tensor* results, ggml_tensor* weights);

// The most tensors that all of these together make.
constexpr int64_t most_expert_nodes(int64_t active) {
    return 48 + 2 * active;
}

}  // namespace inspan
