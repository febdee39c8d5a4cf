// All that a rank allocates on a GPU with the CUDA backend. The backend takes its sizes from here, so a
// plan's figure is exact at any context.
#pragma once

#include "cuda_kernels/parameters.h"
#include "sharding/program.h"

namespace inspan::cuda {

// Steps of up to this many tokens replay a graph. Larger ones are long enough to hide their launches.
constexpr int64_t most_captured_rows = 64;
// From this many rows on, widening the weights for cuBLAS costs less than it gains.
constexpr int64_t least_cublas_rows = 128;
// Weights are widened a slab at a time, which the larger cards' second-level cache can hold.
constexpr Bytes slab_bytes = 32 * mebibyte;
constexpr Bytes cublas_workspace_bytes = 4 * mebibyte;
// The most that splitting long sequences adds to attention: blocks for each KV head, and results.
constexpr int64_t most_split_blocks = 256;
constexpr int64_t most_split_results = 256;

// The type in which weights are held: their own, or Q8_0 if that has no kernels.
WeightType held_type(ggml_type type);
Bytes matrix_bytes(const Slice& slice);
Bytes held_bytes(const Slice& slice, bool is_vector);

// What the host tells the device about a step of up to `rows` tokens, in bytes from the start.
struct InputLayout {
    // The first words.
    enum Count { sequence, tokens, outputs, received, stage_tokens, stage_outputs, counts };

    InputLayout(int64_t rows, int64_t group);

    int64_t unsplit_tiles;
    Bytes shortlists, places, tiles, output_rows;
    // For tokens and for outputs, where sequences are split: the member that each of the stage's rows belongs
    // to, and the place among those of each of the rank's own.
    std::array<Bytes, 2> owners, stage_rows;
    Bytes end;
};

enum class Buffer {
    // Each half of a step has its own.
    inputs,
    hidden,
    kept,
    partial,
    logits,
    candidates,
    adjustments,
    // What these hold is dead by the next sum, so the halves share them.
    normed,
    query,
    key,
    value,
    gate,
    up,
    routes,
    received_routes,
    jobs,
    visits,
    expert_results,
    stored_queries,
    split_results,
    log_sums,
    normed_activations,
    other_activations,
    widened,
    cublas_workspace,
    // These never change.
    page_table,
    frequencies,
};
constexpr size_t own_buffers = static_cast<size_t>(Buffer::normed);
constexpr size_t buffer_count = static_cast<size_t>(Buffer::frequencies) + 1;

// Where a value's floats are, if it ever exists as such.
std::optional<Buffer> buffer_of(Value value, Rows rows = Rows::all);

std::array<Bytes, buffer_count> buffer_sizes(const ModelConfig& config, const RankProgram& program);

// The memory through which the ranks of a stage exchange rows.
struct LinkSizes {
    LinkSizes(const ModelConfig& config, const Plan& plan);

    // Small exchanges keep their floats, since they would gain less than rounding costs.
    int value_bytes(int64_t rows) const;
    int row_bytes(int64_t rows) const;
    // Both have room for floats, so that what fits does not depend on the wire, which is chosen later.
    // For steps that are captured, and for all that split their sequences: one of a mailbox's two slots.
    Bytes slot_bytes() const;
    // For the other sums: one rank's term of that half of a step.
    Bytes term_bytes(int64_t half) const;
    Bytes device_bytes() const;

    int members;
    int width;
    Wire wire;
    int route_bytes;  // 0 unless sequences are split
    int64_t batch_rows;
    int64_t halves;
};

// Beside RankProgram's weight_bytes and kv_bytes.
Bytes working_bytes(const ModelSpec& spec, const Plan& plan, const RankProgram& program);

}  // namespace inspan::cuda
