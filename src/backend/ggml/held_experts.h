// Runs the experts of a GPU that holds only some of them.
//
// ggml's product by experts wants each row to name different experts, all on the device, and cannot skip
// a row. So the host lists the visits to this rank's experts, and a small graph is made for just those.
#pragma once

#include "backend/ggml/memory.h"
#include "backend/routing.h"

namespace inspan {

class HeldExperts {
public:
    // Checks that the largest step fits, and that the device can run all of it.
    HeldExperts(const RankGraph& graph, const GpuMemory& memory, ggml_backend_t backend, int64_t active);

    // Where a value of Rows::received lives.
    ggml_tensor* home(const RankNode& node) const {
        return node.as<ops::Experts>() != nullptr ? results_ : received_;
    }

    // For as many tokens as `routes` has. The device must have finished the last.
    void run(const RankNode& node, std::span<const float> routes, ggml_tensor* input, ggml_tensor* output);

private:
    // A token has `slots` places for its results: as many as the token with the most visits needs.
    struct Sizes {
        int64_t tokens, visits, slots;
    };

    Sizes upload_lists(std::span<const float> routes);
    ggml_cgraph* build(const RankNode& node, Sizes sizes, ggml_tensor* input, ggml_tensor* output);

    const RankGraph& graph_;
    const GpuMemory& memory_;
    ggml_backend_t backend_;
    const int64_t active_;
    const int64_t most_visits_;
    TensorBuffer storage_;
    ggml_tensor* received_;
    ggml_tensor* results_;
    ggml_tensor* visit_tokens_;
    ggml_tensor* visit_experts_;
    ggml_tensor* slot_visits_;
    ggml_tensor* slot_weights_;       // 0 for an empty slot
    ggml_backend_buffer_ptr pinned_;  // those four lists
    ggml_context_ptr context_;
    ggml_gallocr_ptr allocator_;
};

}  // namespace inspan
