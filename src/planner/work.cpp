#include "planner/work.h"

#include "sharding/cuda_fusion.h"

namespace inspan {
namespace {

void add_product(Products& products, const Slice& slice) {
    const auto weights = static_cast<double>(slice.values());
    products.bytes += static_cast<double>(slice.bytes);
    products.weights += weights;
    products.weights_by_type[slice.type] += weights;
}

void add_state(Work& work, const StateLayout& layout, const State& state, const OpWork& own) {
    const auto bytes = static_cast<double>(state.planes() * state.heads * layout.head_bytes(state));
    if (state.pool() == Pool::slots) {
        work.recurrent_bytes += bytes;
        work.recurrent_multiplications += own.recurrent_multiplications;
        return;
    }
    AttentionLoad& load = work.attention[state.window];
    load.cell_bytes += bytes;
    load.multiplications += own.attention_multiplications;
    load.expanded_multiplications += own.expanded_attention_multiplications;
}

}  // namespace

Work work_of(const RankGraph& graph) {
    Work work{.cuda_kernels = cuda::Fusion(graph).kernels,
              .layers = graph.layers,
              .held_experts = graph.experts.size()};
    // Rows that are received take the path of those that were dispatched.
    RowWork* dispatched = &work.all;
    for (const RankNode& node : graph.nodes) {
        RowWork& path = node.rows == Rows::received ? *dispatched
                        : node.rows == Rows::all    ? work.all
                                                    : work.outputs;
        const OpWork own = node.op->work(graph.sizes(node));
        const bool has_experts = node.as<ops::Experts>() != nullptr;
        work.ops += own.values > 0 ? 1 : 0;
        work.expert_layers += has_experts ? 1 : 0;
        path.values += own.values;
        path.expert_values += own.expert_values;
        for (const int slice : node.slices) {
            if (slice == no_slice || !graph.slices[slice].is_matrix) continue;
            add_product(has_experts                   ? path.experts
                        : node.rows == Rows::gathered ? work.gathered
                                                      : path.dense,
                        graph.slices[slice]);
        }
        if (node.state >= 0) add_state(work, graph.state, graph.state.states[node.state], own);
        if (const auto* sum = node.as<ops::AllReduce>()) {
            ++(sum->exact ? path.exact_reductions : path.reductions);
            if (sum->exact) work.exact_width = node.width;
        }
        if (node.as<ops::Dispatch>() != nullptr) ++(dispatched = &path)->dispatches;
    }
    return work;
}

}  // namespace inspan
