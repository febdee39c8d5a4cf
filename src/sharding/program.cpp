#include "sharding/program.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace inspan {
namespace {

using Kind = Op::Kind;

class Lowering {
public:
    Lowering(const ModelSpec& spec, const Plan& plan, int rank)
        : spec_(spec),
          config_(spec.config),
          plan_(plan),
          stage_(plan.stages[rank / plan.tp()]),
          shard_(stage_.shards[rank % plan.tp()]),
          stream_{Value::hidden, config_.width} {
        program_.vocabulary = shard_.vocabulary;
        program_.cache_layers = stage_.layers.size();
        program_.kv_heads = kv_heads().size();
        program_.head_size = config_.head_size;
        program_.cache_planes = config_.is_latent() ? 1 : 2;
        program_.cache_cells = plan.arena_cells();
        program_.experts = shard_.experts;
        program_.active_experts = config_.experts.active;
        program_.capacity = plan.capacity;
        program_.capacity.sequences = round_up(plan.capacity.sequences, plan.arenas());
        program_.activation_sets = plan.overlap_from > 0 ? 2 : 1;
        program_.segments.emplace_back();
    }

    RankProgram run() && {
        for (int64_t layer = stage_.layers.begin; layer < stage_.layers.end; ++layer) {
            std::visit([&](const auto& block) { attention(block, layer); }, spec_.layers[layer].attention);
            mlp(spec_.layers[layer].mlp);
        }
        program_.result = stage_.layers.end == config_.layers ? logits() : stream_;
        program_.segments.back().lasting = {program_.result};
        return std::move(program_);
    }

private:
    void attention(const AttentionBlock& block, int64_t layer) {
        const Operand normed = normalize(block.norm, stream_, Value::normed);
        const Operand query = project(block.query, normed, Value::query);
        const Operand key = project(block.key, normed, Value::key);
        project(block.value, normed, Value::value);
        if (block.query_norm) normalize(*block.query_norm, query, query.value);
        if (block.key_norm) normalize(*block.key_norm, key, key.value);
        emit(Kind::rotate, query, query);
        emit(Kind::rotate, key, key);
        const Operand attended = attend(query, query.width, layer);
        add_to_stream(partial_product(block.output, attended, Value::partial), block.output.bias);
    }

    void attention(const LatentBlock& block, int64_t layer) {
        const Operand normed = normalize(block.norm, stream_, Value::normed);
        const Operand source =
            block.query_down
                ? normalize(*block.query_norm, project({*block.query_down}, normed, Value::up), Value::up)
                : normed;
        const Operand query = project({block.query}, source, Value::query);
        const LatentConfig& latent = config_.latent;
        const auto compress = [&](Range rows, Value value) {
            return emit(Kind::multiply, normed, {value, rows.size()},
                        hold({block.kv_down, rows, {0, config_.width}}));
        };
        normalize(block.kv_norm, compress({0, latent.kv_rank}, Value::value), Value::value);
        const Operand key = compress({latent.kv_rank, config_.head_size}, Value::key);
        emit(Kind::rotate, key, key);
        // Expanding the cache would cost more than moving the queries into its space, and the results back.
        const int64_t heads = shard_.query_heads.size();
        const Operand absorbed = emit(Kind::multiply_heads, query, {Value::gate, heads * config_.head_size},
                                      hold_expansion(block.key_expansion, true));
        const Operand attended = attend(absorbed, heads * latent.kv_rank, layer);
        const Operand values =
            emit(Kind::multiply_heads, attended, {Value::up, heads * latent.value_size, attended.rows},
                 hold_expansion(block.value_expansion, false));
        add_to_stream(partial_product(block.output, values, Value::partial), block.output.bias);
    }

    Operand attend(Operand query, int64_t width, int64_t layer) {
        Operand attended = emit(Kind::attend, query, {Value::attended, width}, layer - stage_.layers.begin);
        if (layer == config_.layers - 1) {
            stream_ = emit(Kind::keep_outputs, stream_, {Value::kept, stream_.width, Rows::outputs});
            attended = emit(Kind::keep_outputs, attended, {Value::query, attended.width, Rows::outputs});
        }
        return attended;
    }

    void mlp(const MlpBlock& block) {
        const Operand normed = normalize(block.norm, stream_, Value::normed);
        if (!block.experts)
            return add_to_stream(dense_mlp(*block.dense, normed, Value::partial), block.dense->down.bias);
        const Operand scores = project({block.router->weight}, normed, Value::key);
        const Operand routes = emit(Kind::route, scores, program_.routes(normed.rows),
                                    block.router->bias ? hold(*block.router->bias) : -1);
        if (plan_.form == ExpertForm::data_parallel_attention) return visit_experts(block, normed, routes);
        if (plan_.ep > 1) end_segment({normed, routes});
        const Operand partial = experts(*block.experts, normed);
        if (block.dense) {
            if (plan_.ep > 1) end_segment({normed, partial});
            emit(Kind::add, dense_mlp(*block.dense, normed, Value::value), partial);
        }
        add_to_stream(partial, std::nullopt);
    }

    // The shared experts work while the tokens are on their way to the others.
    void visit_experts(const MlpBlock& block, Operand normed, Operand routes) {
        const Operand received{Value::normed, config_.width, Rows::received};
        const Operand sum{Value::partial, config_.width, normed.rows};
        end_segment({normed, routes}).transfer = {Transfer::Kind::dispatch, normed, received};
        if (block.dense) emit(Kind::add, dense_mlp(*block.dense, normed, Value::value), stream_);
        end_segment({}).transfer = {Transfer::Kind::collect, normed, received};
        const Operand results = experts(*block.experts, received);
        end_segment({results}).transfer = {Transfer::Kind::combine, sum, results};
        emit(Kind::add, sum, stream_);
    }

    Operand experts(const Mlp& mlp, Operand input) {
        const int64_t first = hold(mlp.gate.weight);
        hold(mlp.up.weight);
        hold(mlp.down.weight);
        return emit(Kind::experts, input, {Value::partial, config_.width, input.rows}, first);
    }

    Operand logits() {
        Operand normed = normalize(spec_.final_norm, stream_, Value::normed);
        if (plan_.form == ExpertForm::data_parallel_attention) {
            const Operand own = std::exchange(normed, {Value::normed, config_.width, Rows::gathered});
            end_segment({own}).transfer = {Transfer::Kind::gather, own, normed};
        }
        return project({spec_.head}, normed, Value::logits);
    }

    Operand dense_mlp(const Mlp& mlp, Operand input, Value output) {
        const Operand gate = project(mlp.gate, input, Value::gate);
        const Operand up = project(mlp.up, input, Value::up);
        return partial_product(mlp.down, emit(Kind::gate, up, gate), output);
    }

    Operand normalize(TensorId weight, Operand input, Value output) {
        return emit(Kind::normalize, input, {output, input.width, input.rows}, hold(weight));
    }

    // A product whose input every rank has in full, and whose outputs are divided.
    Operand project(const Linear& linear, Operand input, Value value) {
        const int64_t slice = hold(linear.weight);
        const Operand output{value, program_.slices[slice].rows.size(), input.rows};
        emit(Kind::multiply, input, output, slice);
        if (linear.bias) emit(Kind::add_bias, output, output, hold(*linear.bias));
        return output;
    }

    // A product whose input is divided, so that each rank gets one term of a sum.
    Operand partial_product(const Linear& linear, Operand input, Value output) {
        const int64_t slice = hold(linear.weight);
        const Range held = program_.slices[slice].columns;
        const Range own =
            indices(spec_.tensors[linear.weight].column_axis, spec_.tensors[linear.weight].columns);
        // The blocks at the edges also cover a neighbour's inputs, which must count as zero here.
        if (held != own)
            input = emit(Kind::pad, input, {Value::padded, held.size(), input.rows}, own.begin - held.begin);
        return emit(Kind::multiply, input, {output, config_.width, input.rows}, slice);
    }

    void add_to_stream(Operand partial, std::optional<TensorId> bias) {
        if (plan_.tp() > plan_.arenas()) end_segment({partial}).reduced = partial;
        emit(Kind::add, partial, stream_);
        // After the sum, or it would be added once for each rank.
        if (bias) emit(Kind::add_bias, stream_, stream_, hold(*bias));
    }

    Segment& end_segment(std::vector<Operand> lasting) {
        lasting.push_back(stream_);
        program_.segments.back().lasting = std::move(lasting);
        program_.segments.emplace_back();
        return program_.segments[program_.segments.size() - 2];
    }

    Range kv_heads() const { return shard_.query_heads.units(config_.group_size()); }

    Range indices(Axis axis, int64_t size) const {
        switch (axis) {
            case Axis::query_head: return shard_.query_heads.scaled(size / config_.heads);
            case Axis::kv_head: return kv_heads().scaled(config_.head_size);
            case Axis::channel: return shard_.channels;
            case Axis::expert_channel: return shard_.expert_channels;
            case Axis::shared_channel: return shard_.shared_channels;
            case Axis::vocabulary: return shard_.vocabulary;
            default: return {0, size};
        }
    }

    int64_t hold(TensorId id) {
        const TensorSpec& tensor = spec_.tensors[id];
        const int64_t block = tensor.is_vector() ? 1 : ggml_blck_size(tensor.type);
        Slice slice{id, indices(tensor.row_axis, tensor.rows),
                    indices(tensor.column_axis, tensor.columns).units(block).scaled(block)};
        if (tensor.experts > 0) {
            slice.matrices = shard_.experts.size();
            slice.stride = tensor.rows;
            slice.rows = slice.stored_rows(shard_.experts.begin);
        }
        return hold(slice);
    }

    // A joined tensor has each head's rows for keys, the wrong way round for queries, and then those for
    // values.
    int64_t hold_expansion(TensorId id, bool for_keys) {
        const TensorSpec& tensor = spec_.tensors[id];
        const LatentConfig& latent = config_.latent;
        const int64_t stride = tensor.rows / config_.heads;
        const Range rows = !latent.joined ? Range{0, stride}
                           : for_keys     ? Range{0, latent.plain_size}
                                          : Range{latent.plain_size, stride};
        Slice slice{.tensor = id,
                    .rows = rows,
                    .columns = {0, tensor.columns},
                    .matrices = shard_.query_heads.size(),
                    .stride = stride,
                    .transposed = latent.joined && for_keys};
        slice.rows = slice.stored_rows(shard_.query_heads.begin);
        return hold(slice);
    }

    // Norms and biases are held as floats, whatever their type in the file. Blocks cannot be transposed.
    int64_t hold(Slice slice) {
        const TensorSpec& tensor = spec_.tensors[slice.tensor];
        slice.type = tensor.is_vector()                                   ? GGML_TYPE_F32
                     : slice.transposed && ggml_is_quantized(tensor.type) ? GGML_TYPE_F16
                                                                          : tensor.type;
        slice.bytes = slice.matrices * slice.outputs() *
                      (slice.type == tensor.type ? tensor.bytes_of(slice.inputs())
                                                 : Bytes(ggml_row_size(slice.type, slice.inputs())));
        program_.slices.push_back(slice);
        return std::ssize(program_.slices) - 1;
    }

    Operand emit(Kind kind, Operand input, Operand output, int64_t index = 0) {
        program_.segments.back().ops.push_back({kind, input, output, index});
        return output;
    }

    const ModelSpec& spec_;
    const ModelConfig& config_;
    const Plan& plan_;
    const Stage& stage_;
    const Shard& shard_;
    Operand stream_;
    RankProgram program_;
};

}  // namespace

std::array<int64_t, value_count> RankProgram::value_sizes() const {
    std::array<int64_t, value_count> sizes{};
    const auto need = [&](Value value, int64_t size) {
        sizes[static_cast<size_t>(value)] = std::max(sizes[static_cast<size_t>(value)], size);
    };
    for (const Segment& segment : segments) {
        for (const Op& op : segment.ops) {
            for (const Operand& operand : {op.input, op.output})
                need(operand.value, max_rows(operand.rows) * operand.width);
            if (op.kind != Op::Kind::experts) continue;
            // The experts work in these three, with a row for each visit of a token.
            const int64_t visits = max_visits(op.input.rows);
            const int64_t channels = slices[op.index + 2].inputs();
            need(Value::gate, visits * channels);
            need(Value::up, visits * channels);
            need(Value::padded, visits * round_up(std::max(channels, op.input.width), 16));
            need(Value::routes, max_rows(op.input.rows) * routes(op.input.rows).width);
        }
    }
    return sizes;
}

Bytes RankProgram::weight_bytes() const {
    Bytes total = 0;
    for (const Slice& slice : slices) total += slice.bytes;
    return total;
}

Bytes RankProgram::activation_bytes() const {
    // Every value, and a second copy of the largest: the input of a product in the kernel's layout.
    const auto sizes = value_sizes();
    return activation_sets * Bytes{sizeof(float)} *
           std::accumulate(sizes.begin(), sizes.end(), std::ranges::max(sizes));
}

RankProgram lower(const ModelSpec& spec, const Plan& plan, int rank) {
    return Lowering(spec, plan, rank).run();
}

}  // namespace inspan
