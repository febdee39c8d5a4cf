// docs/gpus.md lists what each operation emitted here needs on CUDA.
#include "backend/ggml/step_graphs.h"

#include <cmath>

#include "base/error.h"

namespace inspan {

std::vector<RunShape> shape_of(const Batch& batch) {
    std::vector<RunShape> shape;
    shape.reserve(batch.runs.size());
    for (const Run& run : batch.runs) {
        shape.push_back(
            {run.first_cell, round_up(run.position + run.tokens, page_cells), run.tokens, run.wants_logits});
    }
    return shape;
}

StepGraphs::StepGraphs(const Assignment& assignment, const GpuMemory& memory, ggml_backend_t backend,
                       const Batch& batch, const RowCounts& rows, bool narrows)
    : program_(assignment.program),
      config_(assignment.model.spec().config),
      memory_(memory),
      backend_(backend),
      shape_(shape_of(batch)),
      rows_(rows),
      rope_magnitude_(rotation_of(config_).magnitude),
      inputs_(shape_.size() + 24) {
    declare_inputs(narrows);
    for (const Segment& segment : program_.segments) build(segment);
    allocate();
}

void StepGraphs::declare_inputs(bool narrows) {
    ggml_context* context = inputs_.context.get();
    positions_ = ggml_new_tensor_1d(context, GGML_TYPE_I32, std::max<int64_t>(rows_.all, 1));
    cells_ = ggml_new_tensor_1d(context, GGML_TYPE_I64, std::max<int64_t>(rows_.all, 1));
    output_rows_ = ggml_new_tensor_1d(context, GGML_TYPE_I32, std::max<int64_t>(rows_.outputs, 1));
    for (const RunShape& run : shape_)
        masks_.push_back(ggml_new_tensor_2d(context, GGML_TYPE_F16, run.cells, run.tokens));
    const auto give_home = [&](const Operand& operand) {
        if (rows_[operand.rows] == 0 || homes_.contains({operand.value, operand.rows})) return;
        const bool narrow =
            narrows && operand.value == Value::partial && rows_[operand.rows] >= least_narrowed_rows;
        homes_[{operand.value, operand.rows}] = ggml_new_tensor_2d(
            context, narrow ? GGML_TYPE_BF16 : GGML_TYPE_F32, operand.width, rows_[operand.rows]);
    };
    give_home({Value::hidden, config_.width, Rows::all});
    for (const Segment& segment : program_.segments) {
        for (const Operand& operand : segment.lasting) give_home(operand);
        if (!segment.transfer) continue;
        give_home(segment.transfer->own);
        give_home(segment.transfer->other);
    }
    inputs_.allocate(backend_, "a step's inputs");
}

void StepGraphs::set_inputs(const Batch& batch) const {
    if (batch.runs.empty()) return;
    std::vector<int32_t> positions;
    std::vector<int64_t> cells;
    std::vector<int32_t> output_rows;
    for (size_t index = 0; index < batch.runs.size(); ++index) {
        const Run& run = batch.runs[index];
        const int64_t width = shape_[index].cells;
        std::vector<ggml_fp16_t> mask(run.tokens * width, ggml_fp32_to_fp16(-INFINITY));
        for (int64_t i = 0; i < run.tokens; ++i) {
            positions.push_back(run.position + i);
            cells.push_back(run.first_cell + run.position + i);
            std::fill_n(&mask[i * width], run.position + i + 1, 0);
        }
        ggml_backend_tensor_set(masks_[index], mask.data(), 0, ggml_nbytes(masks_[index]));
        if (run.wants_logits) output_rows.push_back(std::ssize(positions) - 1);
    }
    ggml_backend_tensor_set(positions_, positions.data(), 0, ggml_nbytes(positions_));
    ggml_backend_tensor_set(cells_, cells.data(), 0, ggml_nbytes(cells_));
    if (!output_rows.empty())
        ggml_backend_tensor_set(output_rows_, output_rows.data(), 0, ggml_nbytes(output_rows_));
}

void StepGraphs::build(const Segment& segment) {
    const auto count = [&](Op::Kind kind) { return std::ranges::count(segment.ops, kind, &Op::kind); };
    const size_t most_nodes = 4 * segment.ops.size() + 32 * count(Op::Kind::attend) * shape_.size() +
                              12 * count(Op::Kind::multiply_heads) +
                              most_expert_nodes(program_.active_experts) * count(Op::Kind::route) + 16;
    context_ = contexts_.emplace_back(graph_context(most_nodes)).get();
    ggml_cgraph* graph = graphs_.emplace_back(ggml_new_graph_custom(context_, most_nodes, false));
    computed_.clear();
    for (const Op& op : segment.ops) {
        const bool held_apart =
            op.kind == Op::Kind::experts && program_.experts.size() < config_.experts.count;
        if (rows_[op.output.rows] == 0 || held_apart) continue;
        ggml_build_forward_expand(graph, computed_[op.output.value] = translate(op));
    }
    for (const Operand& operand : segment.lasting) {
        if (rows_[operand.rows] == 0 || !computed_.contains(operand.value)) continue;
        ggml_tensor* value =
            operand.value == Value::routes ? join_routes(context_, routes_) : computed_[operand.value];
        ggml_build_forward_expand(graph, ggml_cpy(context_, value, home(operand)));
    }
    check_nodes(backend_, graph);
}

// Segments run one after another, so they share one buffer. It must reach its full size before any
// graph is given addresses in it.
void StepGraphs::allocate() {
    allocator_.reset(ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend_)));
    for (const bool assign : {false, true}) {
        for (ggml_cgraph* graph : graphs_) {
            if (ggml_graph_n_nodes(graph) == 0) continue;
            if (ggml_gallocr_reserve(allocator_.get(), graph) &&
                (!assign || ggml_gallocr_alloc_graph(allocator_.get(), graph)))
                continue;
            throw does_not_fit("{} has no room for a step's activations; lower --batch-tokens or --context",
                               ggml_backend_name(backend_));
        }
    }
}

ggml_tensor* StepGraphs::current(const Operand& operand) const {
    const auto found = computed_.find(operand.value);
    if (found != computed_.end()) return found->second;
    ggml_tensor* stored = home(operand);
    return stored->type == GGML_TYPE_F32 ? stored : ggml_cast(context_, stored, GGML_TYPE_F32);
}

ggml_tensor* StepGraphs::translate(const Op& op) {
    ggml_tensor* input = current(op.input);
    const int64_t rows = input->ne[1];
    switch (op.kind) {
        case Op::Kind::normalize: {
            ggml_tensor* weight = memory_.weights[op.index];
            const auto normalize = [&](ggml_tensor* runs) {
                return ggml_mul(context_, ggml_rms_norm(context_, runs, config_.norm_epsilon), weight);
            };
            if (weight->ne[0] == op.input.width) return normalize(input);
            ggml_tensor* heads =
                ggml_reshape_3d(context_, input, weight->ne[0], op.input.width / weight->ne[0], rows);
            return ggml_reshape_2d(context_, normalize(heads), op.input.width, rows);
        }
        case Op::Kind::rotate: {
            const int64_t size = config_.rotated_size();
            ggml_tensor* heads = ggml_reshape_3d(context_, input, size, op.input.width / size, rows);
            return ggml_reshape_2d(context_, rotate(heads), op.input.width, rows);
        }
        case Op::Kind::pad:
            return ggml_pad_ext(context_, input, op.index, op.output.width - op.input.width - op.index, 0, 0,
                                0, 0, 0, 0);
        case Op::Kind::multiply: return ggml_mul_mat(context_, memory_.weights[op.index], input);
        case Op::Kind::add_bias: return ggml_add(context_, input, memory_.weights[op.index]);
        case Op::Kind::add: return ggml_add(context_, input, current(op.output));
        case Op::Kind::gate: return ggml_swiglu_split(context_, current(op.output), input);
        case Op::Kind::keep_outputs: return ggml_get_rows(context_, input, output_rows_);
        case Op::Kind::attend: return attend(op);
        case Op::Kind::multiply_heads: return multiply_heads(op);
        case Op::Kind::route:
            routes_ = route_nodes(context_, config_.experts, input,
                                  op.index < 0 ? nullptr : memory_.weights[op.index]);
            return routes_.weights;
        case Op::Kind::experts:
            return mix_results(context_,
                               expert_results(context_, program_, memory_, op, input, routes_.experts),
                               routes_.weights);
    }
    throw failure("internal error: an unknown operation");
}

// All scaling is in the divisors, so ggml's own YaRN is switched off.
ggml_tensor* StepGraphs::rotate(ggml_tensor* heads) {
    const int mode =
        config_.architecture->rope_pairs == RopePairs::halves ? GGML_ROPE_TYPE_NEOX : GGML_ROPE_TYPE_NORMAL;
    return ggml_rope_ext(context_, heads, positions_, memory_.rope_divisors, static_cast<int>(heads->ne[0]),
                         mode, config_.context, config_.rope.base, 1, 0, rope_magnitude_, 32, 1);
}

ggml_tensor* StepGraphs::multiply_heads(const Op& op) {
    ggml_tensor* input = current(op.input);
    ggml_tensor* weights = memory_.weights[op.index];
    const int64_t heads = weights->ne[2];
    const int64_t size = op.input.width / heads;
    const int64_t rows = input->ne[1];
    const auto of_each_head = [&](Range part) {
        return ggml_view_3d(context_, input, part.size(), heads, rows, size * sizeof(float), input->nb[1],
                            part.begin * sizeof(float));
    };
    const auto swap_axes = [&](ggml_tensor* tensor) { return ggml_permute(context_, tensor, 0, 2, 1, 3); };
    ggml_tensor* products =
        swap_axes(ggml_mul_mat(context_, weights, swap_axes(of_each_head({0, weights->ne[0]}))));
    if (size == weights->ne[0]) return ggml_cont_2d(context_, products, op.output.width, rows);
    // Copied, because Vulkan's rotation cannot read from an arbitrary offset.
    ggml_tensor* rest = rotate(ggml_cont(context_, of_each_head({weights->ne[0], size})));
    return ggml_reshape_2d(context_, ggml_concat(context_, products, rest, 0), op.output.width, rows);
}

ggml_tensor* StepGraphs::attend(const Op& op) {
    // Nothing reads these nodes' results, so they must enter the graph before the attention does.
    const auto store = [&](ggml_tensor* pool, ggml_tensor* rows) {
        ggml_build_forward_expand(graphs_.back(), ggml_set_rows(context_, pool, rows, cells_));
    };
    if (config_.is_latent()) {
        store(memory_.keys[op.index],
              ggml_concat(context_, computed_.at(Value::value), computed_.at(Value::key), 0));
    } else {
        store(memory_.keys[op.index], computed_.at(Value::key));
        store(memory_.values[op.index], computed_.at(Value::value));
    }
    ggml_tensor* all = current(op.input);
    if (shape_.size() == 1) return attend_run(all, op.index, 0);
    std::vector<ggml_tensor*> results;
    size_t offset = 0;
    for (size_t run = 0; run < shape_.size(); ++run) {
        // Copied, because Vulkan's attention cannot read from an arbitrary offset.
        ggml_tensor* queries = ggml_cont(
            context_, ggml_view_2d(context_, all, all->ne[0], shape_[run].tokens, all->nb[1], offset));
        results.push_back(attend_run(queries, op.index, run));
        offset += shape_[run].tokens * all->nb[1];
    }
    return join(results);
}

ggml_tensor* StepGraphs::attend_run(ggml_tensor* queries, int64_t layer, size_t run) {
    const RunShape& shape = shape_[run];
    const int64_t size = config_.head_size;
    const int64_t heads = queries->ne[0] / size;
    const int64_t width = heads * config_.attended_size();
    const float scale = config_.score_scale();
    ggml_tensor* key_pool = memory_.keys[layer];
    ggml_tensor* value_pool = config_.is_latent() ? key_pool : memory_.values[layer];
    // Queries, keys and values all become [head][position][dimension].
    const auto by_head = [&](ggml_tensor* tensor) { return ggml_permute(context_, tensor, 0, 2, 1, 3); };
    const auto extent = [&](ggml_tensor* pool, int64_t first_cell, int64_t dimensions) {
        return by_head(ggml_view_3d(context_, pool, dimensions, program_.kv_heads, shape.cells,
                                    pool->nb[1] / program_.kv_heads, pool->nb[1], first_cell * pool->nb[1]));
    };
    ggml_tensor* query = by_head(ggml_reshape_3d(context_, queries, size, heads, shape.tokens));
    ggml_tensor* fused = ggml_flash_attn_ext(context_, query, extent(key_pool, shape.first_cell, size),
                                             extent(value_pool, shape.first_cell, config_.attended_size()),
                                             masks_[run], scale, 0, 0);
    ggml_flash_attn_ext_set_prec(fused, GGML_PREC_F32);
    // Without tensor cores, CUDA accepts any number of latent heads and then aborts unless four divides it.
    if (ggml_backend_supports_op(backend_, fused) && (size != 576 || heads % 4 == 0))
        return ggml_reshape_2d(context_, fused, width, shape.tokens);

    flash_ = false;
    // Quantised blocks cannot be transposed, and Vulkan multiplies only by contiguous ones.
    const auto plain = [&](ggml_tensor* pool, int64_t dimensions) {
        if (!ggml_is_quantized(pool->type)) return extent(pool, shape.first_cell, dimensions);
        ggml_tensor* rows = ggml_view_2d(context_, pool, pool->ne[0], shape.cells, pool->nb[1],
                                         shape.first_cell * pool->nb[1]);
        return extent(ggml_cast(context_, rows, GGML_TYPE_F32), 0, dimensions);
    };
    ggml_tensor* scores = ggml_mul_mat(context_, plain(key_pool, size), query);
    ggml_mul_mat_set_prec(scores, GGML_PREC_F32);
    ggml_tensor* weights = ggml_soft_max_ext(context_, scores, masks_[run], scale, 0);
    ggml_tensor* transposed =
        ggml_cont(context_, ggml_transpose(context_, plain(value_pool, config_.attended_size())));
    return ggml_cont_2d(context_, by_head(ggml_mul_mat(context_, transposed, weights)), width, shape.tokens);
}

// In halves, so that no row is copied more than log2(parts) times.
ggml_tensor* StepGraphs::join(std::span<ggml_tensor* const> parts) {
    if (parts.size() == 1) return parts.front();
    return ggml_concat(context_, join(parts.first(parts.size() / 2)), join(parts.subspan(parts.size() / 2)),
                       1);
}

}  // namespace inspan
