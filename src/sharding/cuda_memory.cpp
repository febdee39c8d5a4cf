#include "sharding/cuda_memory.h"

#include <bit>
#include <numeric>

namespace inspan::cuda {
namespace {

static_assert(cache_page_cells == page_cells);
static_assert(std::has_single_bit(uint64_t{least_narrowed_rows - 1}),
              "all steps of a graph share their format");

class Sizing {
public:
    Sizing(const ModelConfig& config, const RankProgram& program) : config_(config), program_(program) {}

    std::array<Bytes, buffer_count> run() && {
        for (const Segment& segment : program_.segments) {
            for (const Op& op : segment.ops) add(op);
            if (!segment.transfer) continue;
            need_floats(segment.transfer->own);
            need_floats(segment.transfer->other);
        }
        need(Buffer::page_table, 4 * program_.cache_cells / page_cells);
        need(Buffer::frequencies, 4 * config_.rotated_size());
        if (program_.result.value == Value::logits) {
            const int64_t outputs = program_.capacity.max_outputs();
            need(Buffer::candidates, outputs * most_candidates * Bytes{sizeof(FoundToken)});
            need(Buffer::adjustments, (4096 + 512 * outputs) * Bytes{sizeof(Adjustment)});
        }
        return sizes_;
    }

private:
    void need(Buffer buffer, Bytes bytes) {
        Bytes& size = sizes_[static_cast<size_t>(buffer)];
        size = std::max(size, round_up(bytes, 256));
    }

    void need_floats(const Operand& operand) {
        if (const auto buffer = buffer_of(operand.value, operand.rows))
            need(*buffer, 4 * program_.max_rows(operand.rows) * operand.width);
    }

    // A few rows are floats, bytes and scales, and more are halves.
    void need_activations(Value value, int64_t tokens, int64_t rows_per_token, const Slice& slice) {
        const int64_t values = rows_per_token * round_up(slice.inputs(), group_values);
        need(value == Value::normed ? Buffer::normed_activations : Buffer::other_activations,
             values * std::max(2 * tokens, 6 * std::min<int64_t>(tokens, most_vector_rows)));
    }

    void add(const Op& op) {
        const int64_t rows = program_.max_rows(op.output.rows);
        // Unless it travels, the normed stream exists only as activations.
        if (op.output.value != Value::normed) need_floats(op.output);
        if (op.input.value == Value::hidden) need_floats(op.input);
        if (op.kind == Op::Kind::attend) add_attention(op, rows);
        if (op.kind == Op::Kind::experts) add_experts(op, rows);
        if (op.kind != Op::Kind::multiply && op.kind != Op::Kind::multiply_heads) return;
        const Slice& slice = program_.slices[op.index];
        need_activations(op.input.value, rows, slice.matrices, slice);
        if (rows < least_cublas_rows || op.kind != Op::Kind::multiply) return;
        const Bytes panel = 2 * panel_rows * (round_up(slice.inputs(), group_values) + rows);
        need(Buffer::widened,
             panel * std::min(divide_up(slice.outputs(), panel_rows), divide_up(slab_bytes, panel)));
        need(Buffer::cublas_workspace, cublas_workspace_bytes);
    }

    void add_attention(const Op& op, int64_t rows) {
        const int64_t heads = op.input.width / config_.head_size;
        need(Buffer::inputs, InputLayout(rows, heads / program_.kv_heads).end);
        need(Buffer::stored_queries, 2 * rows * heads * round_up(config_.head_size, 16));
        need(Buffer::split_results, 4 * (rows + most_split_results) * op.output.width);
        need(Buffer::log_sums, 4 * (rows + most_split_results) * heads);
    }

    void add_experts(const Op& op, int64_t rows) {
        const int64_t visits = rows * program_.active_experts;
        need_floats(program_.routes(op.input.rows));
        need_activations(Value::normed, rows, 1, program_.slices[op.index]);
        need_activations(Value::gate, rows, program_.active_experts, program_.slices[op.index + 2]);
        need(Buffer::expert_results, 4 * visits * op.output.width);
        need(Buffer::visits, 4 * visits);
        need(Buffer::jobs, most_jobs(visits, program_.experts.size()) * Bytes{sizeof(Job)});
    }

    const ModelConfig& config_;
    const RankProgram& program_;
    std::array<Bytes, buffer_count> sizes_{};
};

}  // namespace

WeightType held_type(ggml_type type) {
    const auto own = static_cast<WeightType>(type);
    return layout_of(own).values > 0 ? own : WeightType::Q8_0;
}

Bytes matrix_bytes(const Slice& slice) {
    return layout_of(held_type(slice.type)).matrix_bytes(slice.outputs(), slice.inputs());
}

Bytes held_bytes(const Slice& slice, bool is_vector) {
    return round_up(is_vector ? slice.bytes : slice.matrices * matrix_bytes(slice), 128);
}

InputLayout::InputLayout(int64_t rows, int64_t group) : unsplit_tiles(rows * divide_up(group, 16)) {
    Bytes taken = 0;
    const auto take = [&](Bytes bytes) { return std::exchange(taken, taken + round_up(bytes, 16)); };
    take(4 * counts);
    shortlists = take(rows * Bytes{sizeof(Shortlist)});
    places = take(rows * Bytes{sizeof(Place)});
    tiles = take((unsplit_tiles + most_split_blocks) * Bytes{sizeof(QueryTile)});
    output_rows = take(4 * rows);
    owners = {take(4 * rows), take(4 * rows)};
    stage_rows = {take(4 * rows), take(4 * rows)};
    end = taken;
}

std::optional<Buffer> buffer_of(Value value, Rows rows) {
    switch (value) {
        case Value::hidden: return Buffer::hidden;
        case Value::kept: return Buffer::kept;
        case Value::normed: return Buffer::normed;
        case Value::query: return Buffer::query;
        case Value::key: return Buffer::key;
        case Value::value: return Buffer::value;
        case Value::gate: return Buffer::gate;
        case Value::up: return Buffer::up;
        case Value::routes: return rows == Rows::received ? Buffer::received_routes : Buffer::routes;
        case Value::partial: return Buffer::partial;
        case Value::logits: return Buffer::logits;
        case Value::attended:
        case Value::padded: break;
    }
    return std::nullopt;
}

std::array<Bytes, buffer_count> buffer_sizes(const ModelConfig& config, const RankProgram& program) {
    return Sizing(config, program).run();
}

LinkSizes::LinkSizes(const ModelConfig& config, const Plan& plan)
    : members(plan.tp()),
      width(static_cast<int>(config.width)),
      wire(plan.wire),
      route_bytes(
          plan.form == ExpertForm::data_parallel_attention ? static_cast<int>(8 * config.experts.active) : 0),
      batch_rows(plan.capacity.batch_tokens),
      halves(plan.overlap_from > 0 ? 2 : 1) {}

int LinkSizes::value_bytes(int64_t rows) const {
    return rows < least_narrowed_rows || wire == Wire::f32 ? 4 : wire == Wire::bf16 ? 2 : 1;
}

int LinkSizes::row_bytes(int64_t rows) const {
    const Bytes values = wire_bytes(value_bytes(rows) == 4 ? Wire::f32 : wire, round_up(width, group_values));
    return static_cast<int>(round_up(values + route_bytes, 32));
}

Bytes LinkSizes::slot_bytes() const {
    const int64_t rows = route_bytes > 0 ? batch_rows : std::min(batch_rows, most_captured_rows);
    return flag_bytes + round_up(rows * row_bytes(1), 256);
}

Bytes LinkSizes::term_bytes(int64_t half) const {
    if (route_bytes > 0 || half >= halves) return 0;
    const int64_t rows = divide_up(batch_rows, half + 1);
    return round_up(rows * row_bytes(1), 256);
}

// A mailbox for each member, and for each half two terms of its own and one of every other member.
Bytes LinkSizes::device_bytes() const {
    if (members == 1) return 0;
    const int64_t near = std::min(members, most_members);
    return 2 * near * slot_bytes() + (near + 1) * (term_bytes(0) + term_bytes(1));
}

Bytes working_bytes(const ModelSpec& spec, const Plan& plan, const RankProgram& program) {
    const auto sizes = buffer_sizes(spec.config, program);
    Bytes total = std::reduce(sizes.begin(), sizes.end()) +
                  (program.activation_sets - 1) * std::reduce(sizes.begin(), sizes.begin() + own_buffers) +
                  LinkSizes(spec.config, plan).device_bytes();
    for (const Slice& slice : program.slices) {
        // A format that ggml lacks is only ever planned, at its nominal size.
        const TensorSpec& tensor = spec.tensors[slice.tensor];
        if (tensor.bits == 0) total += held_bytes(slice, tensor.is_vector()) - slice.bytes;
    }
    return total;
}

}  // namespace inspan::cuda
