#include "planner/work.h"

namespace inspan {
namespace {

void add_product(Products& products, const Slice& slice) {
    const auto weights = static_cast<double>(slice.matrices * slice.rows.size() * slice.columns.size());
    products.bytes += static_cast<double>(slice.bytes);
    products.weights += weights;
    products.weights_by_type[slice.type] += weights;
}

int cuda_kernels_of(const Op& op) {
    const Value output = op.output.value;
    switch (op.kind) {
        case Op::Kind::normalize: return output == Value::normed || output == Value::up ? 1 : 0;
        // Keys and values go with the queries, and the up weights with the gate's.
        case Op::Kind::multiply:
            return output == Value::key || output == Value::value || output == Value::up ? 0 : 1;
        case Op::Kind::attend: return 3;
        case Op::Kind::route:
        case Op::Kind::multiply_heads:
        case Op::Kind::experts: return 2;
        default: return 0;
    }
}

}  // namespace

Work work_of(const ModelSpec& spec, const RankProgram& program, const Shard& share) {
    Work work{.layers = program.cache_layers,
              .held_experts = share.experts.size(),
              .kv_bytes_per_cell = program.kv_bytes_per_cell()};
    // Rows that are received take the path of those that were dispatched.
    RowWork* dispatched = &work.all;
    const auto path_of = [&](Rows rows) {
        return rows == Rows::received ? dispatched : rows == Rows::all ? &work.all : &work.outputs;
    };
    for (const Segment& segment : program.segments) {
        for (const Op& op : segment.ops) {
            RowWork& path = *path_of(op.output.rows);
            ++work.ops;
            work.cuda_kernels += cuda_kernels_of(op);
            path.values += static_cast<double>(op.output.width);
            if (op.kind == Op::Kind::multiply || op.kind == Op::Kind::multiply_heads)
                add_product(op.output.rows == Rows::gathered ? work.gathered : path.dense,
                            program.slices[op.index]);
            if (op.kind != Op::Kind::experts) continue;
            ++work.expert_layers;
            for (int part = 0; part < 3; ++part) add_product(path.experts, program.slices[op.index + part]);
            const double visits =
                static_cast<double>(program.active_experts * work.held_experts) / spec.config.experts.count;
            path.expert_values += visits * (3 * program.slices[op.index].outputs() + op.output.width);
        }
        if (segment.reduced) ++path_of(segment.reduced->rows)->reductions;
        if (segment.transfer && segment.transfer->kind == Transfer::Kind::dispatch) {
            dispatched = path_of(segment.transfer->own.rows);
            ++dispatched->dispatches;
        }
    }
    const ModelConfig& config = spec.config;
    const LatentConfig& latent = config.latent;
    const auto heads = static_cast<double>(work.layers * share.query_heads.size());
    work.attention_multiplications = heads * (config.head_size + config.attended_size());
    work.expanded_attention_multiplications =
        config.is_latent() ? heads * (latent.plain_size + latent.rope_size + latent.value_size)
                           : work.attention_multiplications;
    return work;
}

}  // namespace inspan
