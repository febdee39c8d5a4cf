#include "cuda/step_inputs.h"

#include <numeric>

namespace inspan::cuda {
namespace {

int query_group(const ModelConfig& config, const RankProgram& program) {
    const std::vector<Op>& ops = program.segments.front().ops;
    return static_cast<int>(std::ranges::find(ops, Op::Kind::attend, &Op::kind)->input.width /
                            config.head_size / program.kv_heads);
}

}  // namespace

StepInputs::StepInputs(const ModelConfig& config, const RankProgram& program, Bytes bytes)
    : group_(query_group(config, program)),
      most_tile_rows_(most_tile_rows(config.attended_size())),
      most_outputs_(program.capacity.max_outputs()),
      host_(Memory::Kind::pinned, bytes, "a step's inputs"),
      device_(Memory::Kind::device, bytes, "a step's inputs"),
      layout_(0, group_) {}

StepShape StepInputs::captured_shape(int64_t tokens) const {
    const int64_t outputs = std::min(tokens, most_outputs_);
    return {tokens, outputs, tokens, outputs, 16, InputLayout(tokens, group_).most_tiles, true};
}

// Larger tiles read the cache less often, if the runs are long enough to fill them.
StepShape StepInputs::exact_shape(const Batch& batch, const BatchPart* part) const {
    const int64_t tokens = std::ssize(batch.tokens);
    StepShape shape{tokens, batch.outputs(), tokens, batch.outputs()};
    if (part != nullptr) {
        shape.stage_tokens = std::reduce(part->tokens.begin(), part->tokens.end());
        shape.stage_outputs = std::ssize(part->output_owners);
    }
    while (shape.tile_rows < most_tile_rows_ && tokens * group_ > shape.tile_rows * std::ssize(batch.runs))
        shape.tile_rows *= 2;
    shape.tiles = std::ssize(tiles_of(batch, shape.tile_rows));
    return shape;
}

void StepInputs::use(const StepShape& shape) {
    shape_ = shape;
    layout_ = {shape.stage_tokens, group_};
}

// A run's last tile comes first, since it has the most positions to attend to.
std::vector<QueryTile> StepInputs::tiles_of(const Batch& batch, int tile_rows) const {
    std::vector<QueryTile> tiles;
    int first = 0;
    for (const Run& run : batch.runs) {
        const int queries = static_cast<int>(run.tokens) * group_;
        for (int done = (queries - 1) / tile_rows * tile_rows; done >= 0; done -= tile_rows)
            tiles.push_back({first + done, std::min(tile_rows, queries - done)});
        first += queries;
    }
    return tiles;
}

void StepInputs::write(const Batch& batch, const BatchPart* part, int member, uint32_t sequence) const {
    std::fill_n(host_.at(), layout_.end, 0);
    int* counts = host_.at<int>();
    counts[InputLayout::sequence] = static_cast<int>(sequence);
    int& tokens = counts[InputLayout::tokens];
    int& outputs = counts[InputLayout::outputs];
    for (const Run& run : batch.runs) {
        for (int64_t i = 0; i < run.tokens; ++i) {
            host_.at<Place>(layout_.places)[tokens++] = {static_cast<int>(run.position + i),
                                                         static_cast<int>(run.first_cell / page_cells)};
        }
        if (run.wants_logits) host_.at<int>(layout_.output_rows)[outputs++] = tokens - 1;
    }
    std::ranges::copy(tiles_of(batch, shape_.tile_rows), host_.at<QueryTile>(layout_.tiles));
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
