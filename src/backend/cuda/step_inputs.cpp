#include "backend/cuda/step_inputs.h"

#include <numeric>

#include "backend/cuda/attention_work.h"

namespace inspan::cuda {
namespace {

int query_group(const ModelConfig& config, const RankProgram& program) {
    const std::vector<Op>& ops = program.segments.front().ops;
    return static_cast<int>(std::ranges::find(ops, Op::Kind::attend, &Op::kind)->input.width /
                            config.head_size / program.kv_heads);
}

}  // namespace

// Attention gets as many blocks as can run at once, two on each multiprocessor.
StepInputs::StepInputs(const ModelConfig& config, const RankProgram& program, const GpuInfo& gpu, Bytes bytes)
    : group_(query_group(config, program)),
      most_tile_rows_(most_tile_rows(config.attended_size())),
      split_blocks_(std::clamp<int64_t>(2 * gpu.multiprocessors / program.kv_heads, 1, most_split_blocks)),
      most_outputs_(program.capacity.max_outputs()),
      host_(Memory::Kind::pinned, bytes, "a step's inputs"),
      device_(Memory::Kind::device, bytes, "a step's inputs"),
      layout_(0, group_) {}

LaunchShape StepInputs::captured_shape(int64_t tokens) const {
    const int64_t outputs = std::min(tokens, most_outputs_);
    return {tokens, outputs, tokens, outputs, 16, InputLayout(tokens, group_).unsplit_tiles + split_blocks_,
            true};
}

// Larger tiles read the cache less often, if the runs are long enough to fill them, and they leave a block
// for each multiprocessor.
LaunchShape StepInputs::exact_shape(const Batch& batch, const BatchPart* part) const {
    const int64_t tokens = std::ssize(batch.tokens);
    LaunchShape shape{tokens, batch.outputs(), tokens, batch.outputs()};
    if (part != nullptr) {
        shape.stage_tokens = std::reduce(part->tokens.begin(), part->tokens.end());
        shape.stage_outputs = std::ssize(part->output_owners);
    }
    while (shape.tile_rows < most_tile_rows_ &&
           tokens * group_ > shape.tile_rows * std::max(std::ssize(batch.runs), split_blocks_ - 1))
        shape.tile_rows *= 2;
    return shape;
}

void StepInputs::use(const LaunchShape& shape) {
    shape_ = shape;
    layout_ = {shape.stage_tokens, group_};
}

void StepInputs::write(const Batch& batch, const BatchPart* part, int member, uint32_t sequence) {
    std::fill_n(host_.at(), layout_.end, 0);
    int* counts = host_.at<int>();
    counts[InputLayout::sequence] = static_cast<int>(sequence);
    int& tokens = counts[InputLayout::tokens];
    int& outputs = counts[InputLayout::outputs];
    for (const Run& run : batch.runs) {
        tokens += static_cast<int>(run.tokens);
        if (run.wants_logits) host_.at<int>(layout_.output_rows)[outputs++] = tokens - 1;
    }
    const AttentionWork work =
        divide_attention(batch.runs, group_, shape_.tile_rows, split_blocks_, most_split_results);
    if (!shape_.captured) shape_.tiles = std::ssize(work.tiles);
    std::ranges::copy(work.places, host_.at<Place>(layout_.places));
    std::ranges::copy(work.tiles, host_.at<QueryTile>(layout_.tiles));
    if (part != nullptr) write_owners(*part, member);
}

// The stage's tokens go member by member, and its outputs in the order of the step.
void StepInputs::write_owners(const BatchPart& part, int member) const {
    std::array<std::vector<int>, 2> owners{std::vector<int>(), part.output_owners};
    for (int owner = 0; owner < std::ssize(part.tokens); ++owner)
        owners[0].insert(owners[0].end(), part.tokens[owner], owner);
    for (int kind = 0; kind < 2; ++kind) {
        host_.at<int>()[InputLayout::stage_tokens + kind] = static_cast<int>(owners[kind].size());
        std::ranges::copy(owners[kind], host_.at<int>(layout_.owners[kind]));
        int* stage_rows = host_.at<int>(layout_.stage_rows[kind]);
        for (int row = 0; row < std::ssize(owners[kind]); ++row) {
            if (owners[kind][row] == member) *stage_rows++ = row;
        }
    }
}

std::span<Shortlist> StepInputs::shortlists() const {
    return {host_.at<Shortlist>(layout_.shortlists), static_cast<size_t>(shape_.stage_outputs)};
}

void StepInputs::upload(const Stream& stream) const {
    stream.copy(device_.at(), host_.at(), layout_.end);
}

void StepInputs::upload_received(const Stream& stream, int64_t rows) const {
    constexpr Bytes offset = 4 * InputLayout::received;
    *host_.at<int>(offset) = static_cast<int>(rows);
    stream.copy(device_.at(offset), host_.at(offset), sizeof(int));
}

}  // namespace inspan::cuda
