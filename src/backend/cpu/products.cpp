#include "backend/cpu/products.h"

#include "kernels/elementwise.h"

namespace inspan {

Range CpuProducts::joined_with(ValueId first) const {
    const RankGraph& graph = step_.graph;
    ValueId end = first + 1;
    while (end < graph.size() && graph[end].as<ops::Linear>() != nullptr &&
           graph[end].inputs == graph[first].inputs &&
           matrix_of(end).activation_format() == matrix_of(first).activation_format())
        ++end;
    return {first, end};
}

void CpuProducts::multiply(Range nodes) {
    const std::vector<RankNode>& all = step_.graph.nodes;
    const ValueId source = all[nodes.begin].inputs[0];
    const kernels::Matrix first = matrix_of(nodes.begin);
    const kernels::Activations input{first.activation_format(), step_.rows(source), first.columns, prepared_};
    if (const std::pair wanted{source, input.format}; input_ != wanted) {
        step_.threads.share(input.tokens, ThreadPool::least_values / input.columns,
                            [&](Range tokens) { kernels::prepare(input, step_.row(source), tokens); });
        input_ = wanted;
    }
    int64_t all_groups = 0;
    for (int64_t id = nodes.begin; id < nodes.end; ++id)
        all_groups += divide_up(all[id].width, kernels::row_group);
    step_.threads.share(all_groups, 1, [&](Range groups) {
        Range part = groups.scaled(kernels::row_group);
        for (auto id = static_cast<ValueId>(nodes.begin); id < nodes.end; ++id) {
            const Range own{std::max<int64_t>(part.begin, 0), std::min(part.end, all[id].width)};
            if (!own.empty()) multiply_rows(id, input, own);
            const int64_t passed = round_up(all[id].width, kernels::row_group);
            part = {part.begin - passed, part.end - passed};
        }
        ++step_.heartbeat.beats;
    });
}

void CpuProducts::multiply_rows(ValueId id, const kernels::Activations& input, Range rows) const {
    kernels::multiply(matrix_of(id), input, rows, step_.row(id));
    const float* bias = step_.weights.vector(step_.graph[id].slices[ops::Linear::bias]);
    for (int64_t token = 0; bias != nullptr && token < input.tokens; ++token)
        kernels::add(step_.row(id, token) + rows.begin, bias + rows.begin, rows.size());
}

void CpuProducts::multiply_heads(ValueId id) const {
    const RankNode& node = step_.graph[id];
    const int64_t heads = step_.graph.slice(node).matrices.size();
    const int64_t tokens = step_.rows(id);
    const int64_t stride = step_.graph[node.inputs[0]].width;
    step_.threads.share(heads, 1, [&](Range part) {
        thread_local std::vector<std::byte> prepared;
        for (int64_t head = part.begin; head < part.end; ++head, ++step_.heartbeat.beats) {
            const kernels::Matrix matrix = step_.weights.matrix(node.slices[0], head);
            prepared.resize(
                std::max<size_t>(prepared.size(), kernels::activations_bytes(tokens, matrix.columns)));
            const kernels::Activations activations{matrix.activation_format(), tokens, matrix.columns,
                                                   prepared.data()};
            const float* input = step_.row(node.inputs[0]) + head * stride / heads;
            float* output = step_.row(id) + head * node.width / heads;
            kernels::prepare(activations, input, stride, {0, tokens});
            kernels::multiply(matrix, activations, {0, matrix.rows}, output, node.width);
            const int64_t rest = stride / heads - matrix.columns;
            for (int64_t token = 0; token < tokens && rest > 0; ++token)
                std::copy_n(input + token * stride + matrix.columns, rest,
                            output + token * node.width + matrix.rows);
        }
    });
}

}  // namespace inspan
