#include "backend/ggml/held_experts.h"

#include "backend/ggml/expert_nodes.h"
#include "base/error.h"

namespace inspan {

HeldExperts::HeldExperts(const RankGraph& graph, const GpuMemory& memory, ggml_backend_t backend,
                         int64_t active)
    : graph_(graph),
      memory_(memory),
      backend_(backend),
      active_(active),
      most_visits_(graph.max_rows(Rows::all) * std::min(active, graph.experts.size())),
      storage_(6),
      pinned_(allocate_pinned(backend, 4 * most_visits_ * Bytes{sizeof(int32_t)})),
      context_(graph_context(most_expert_nodes(active))),
      allocator_(ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend))) {
    ggml_context* context = storage_.context.get();
    const int64_t tokens = graph.max_rows(Rows::all);
    for (ggml_tensor** rows : {&received_, &results_})
        *rows = ggml_new_tensor_2d(context, GGML_TYPE_F32, graph[RankGraph::input].width, tokens);
    for (ggml_tensor** list : {&visit_tokens_, &visit_experts_, &slot_visits_})
        *list = ggml_new_tensor_1d(context, GGML_TYPE_I32, most_visits_);
    slot_weights_ = ggml_new_tensor_1d(context, GGML_TYPE_F32, most_visits_);
    storage_.allocate(backend, "the tokens of its experts");
    for (const RankNode& node : graph.nodes) {
        if (node.as<ops::Experts>() != nullptr)
            check_nodes(backend,
                        build(node, {tokens, most_visits_, most_visits_ / tokens}, received_, results_));
    }
}

void HeldExperts::run(const RankNode& node, std::span<const float> routes, ggml_tensor* input,
                      ggml_tensor* output) {
    compute(backend_, build(node, upload_lists(routes), input, output));
}

HeldExperts::Sizes HeldExperts::upload_lists(std::span<const float> routes) {
    const std::vector<Visit> visits = visits_to(graph_.experts, routes, active_);
    Sizes sizes{std::ssize(routes) / (2 * active_), std::ssize(visits), 0};
    if (visits.empty()) return sizes;
    std::vector<int64_t> filled(sizes.tokens);
    for (const Visit& visit : visits) sizes.slots = std::max(sizes.slots, ++filled[visit.token]);
    const int64_t all_slots = sizes.tokens * sizes.slots;
    if (all_slots > most_visits_)
        throw failure("{} chose one expert twice for a token; its router's scores may be NaN",
                      ggml_backend_name(backend_));

    auto* tokens = static_cast<int32_t*>(ggml_backend_buffer_get_base(pinned_.get()));
    int32_t* experts = tokens + most_visits_;
    int32_t* slot_visits = experts + most_visits_;
    auto* slot_weights = reinterpret_cast<float*>(slot_visits + most_visits_);
    std::fill_n(slot_visits, all_slots, 0);
    std::fill_n(slot_weights, all_slots, 0.0F);
    for (int32_t i = 0; i < sizes.visits; ++i) {
        tokens[i] = visits[i].token;
        experts[i] = visits[i].expert;
        const int64_t slot = tokens[i] * sizes.slots + --filled[tokens[i]];
        slot_visits[slot] = i;
        slot_weights[slot] = visits[i].weight;
    }
    ggml_backend_tensor_set_async(backend_, visit_tokens_, tokens, 0, sizes.visits * sizeof(int32_t));
    ggml_backend_tensor_set_async(backend_, visit_experts_, experts, 0, sizes.visits * sizeof(int32_t));
    ggml_backend_tensor_set_async(backend_, slot_visits_, slot_visits, 0, all_slots * sizeof(int32_t));
    ggml_backend_tensor_set_async(backend_, slot_weights_, slot_weights, 0, all_slots * sizeof(float));
    return sizes;
}

ggml_cgraph* HeldExperts::build(const RankNode& node, Sizes sizes, ggml_tensor* input, ggml_tensor* output) {
    ggml_context* context = context_.get();
    ggml_reset(context);
    ggml_cgraph* graph = ggml_new_graph_custom(context, most_expert_nodes(active_), false);
    const int64_t width = node.width;
    const auto first = [&](ggml_tensor* list, int64_t count) {
        return ggml_view_1d(context, list, count, 0);
    };
    ggml_tensor* target = ggml_view_2d(context, output, width, sizes.tokens, output->nb[1], 0);
    ggml_tensor* sum = nullptr;
    if (sizes.visits == 0) {
        sum = ggml_fill(context, target, 0);
    } else {
        // Each visit is a row with one choice.
        ggml_tensor* results = expert_results(
            context, graph_, memory_, node, ggml_get_rows(context, input, first(visit_tokens_, sizes.visits)),
            ggml_reshape_2d(context, first(visit_experts_, sizes.visits), 1, sizes.visits));
        ggml_tensor* slots = ggml_get_rows(context, ggml_reshape_2d(context, results, width, sizes.visits),
                                           first(slot_visits_, sizes.tokens * sizes.slots));
        sum = mix_results(context, ggml_reshape_3d(context, slots, width, sizes.slots, sizes.tokens),
                          first(slot_weights_, sizes.tokens * sizes.slots));
    }
    ggml_build_forward_expand(graph, ggml_cpy(context, sum, target));
    // Reserved each time: the allocator would reuse its last layout for any graph of as many nodes.
    if (!ggml_gallocr_reserve(allocator_.get(), graph) || !ggml_gallocr_alloc_graph(allocator_.get(), graph))
        throw does_not_fit("{} has no room for its experts' activations; lower --batch-tokens",
                           ggml_backend_name(backend_));
    return graph;
}

}  // namespace inspan
