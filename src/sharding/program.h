// What one rank does in a step: the weights it holds, and operations between exchanges. The CPU
// and the GPU executors both run this, and its sizes are the ones that a plan is judged by.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "sharding/plan.h"

namespace inspan {

// The part of a tensor that a rank holds: one matrix, or one for each of its experts or heads.
struct Slice {
    TensorId tensor;
    Range rows;      // of the first matrix, counted on through all of the tensor's experts
    Range columns;   // never cut a quantisation block
    ggml_type type;  // in which it is held
    Bytes bytes = 0;
    int64_t matrices = 1;
    int64_t stride = 0;       // rows from one matrix to the next
    bool transposed = false;  // as it is loaded

    Range stored_rows(int64_t matrix) const {
        return {rows.begin + matrix * stride, rows.end + matrix * stride};
    }
    // Of each matrix, as it is held.
    int64_t outputs() const { return (transposed ? columns : rows).size(); }
    int64_t inputs() const { return (transposed ? rows : columns).size(); }
};

// The activations of a step: matrices of floats with one row for each token.
enum class Value {
    hidden,  // the residual stream, the same on all ranks of a stage
    kept,    // the residual stream of the tokens whose logits are wanted
    normed,
    query,
    key,
    value,
    attended,
    gate,
    up,
    padded,
    routes,   // the numbers of a token's experts, and then their weights
    partial,  // this rank's term of a sum over the stage
    logits,
};
constexpr size_t value_count = static_cast<size_t>(Value::logits) + 1;

enum class Rows {
    all,
    outputs,  // after the last attention, only the tokens whose logits are wanted go on
    // Where sequences are split, those two count only the rank's own, and there are also:
    received,  // the stage's tokens that chose one of the rank's experts
    gathered,  // the stage's outputs
};

struct Operand {
    Value value = Value::hidden;
    int64_t width = 0;
    Rows rows = Rows::all;

    friend bool operator==(const Operand&, const Operand&) = default;
};

struct Op {
    enum class Kind {
        normalize,     // output = RMS norm of each run of the input that is as long as the slice, × the slice
        multiply,      // output = slice · input
        add_bias,      // output += slice
        add,           // output += input
        rotate,        // RoPE on each head of the output
        attend,        // caches key and value in layer `index`, or for latent attention the two joined, value
                       // first; output = attention of the input
        gate,          // output = silu(output) × input
        pad,           // output = the input after `index` zeros, and zeros after it
        keep_outputs,  // output = the input's rows of the tokens whose logits are wanted
        // For each head: output = the head's matrix of the slice · the start of the input, and then the rest
        // of the input, rotated.
        multiply_heads,
        route,  // output = the routes for the router's logits in the input; the slice is a bias, or −1 for
                // none
        // output = the weighted sum of the results of those experts in `routes` that the rank holds. Their
        // gate, up and down weights are the slice and the two after it.
        experts,
    };

    Kind kind;
    Operand input;
    Operand output;
    int64_t index = 0;  // of the slice, unless the kind says otherwise
};

// How tokens travel between the ranks of a stage whose sequences are split.
struct Transfer {
    enum class Kind {
        dispatch,  // sends each row of `own`, with its routes, to the ranks that hold its experts
        collect,   // takes in what the ranks dispatched, as `other` and its routes
        combine,   // returns the rows of `other` to their ranks; `own` = the sum of what comes back
        gather,    // `other` = every rank's rows of `own`, in the order of the step
    };

    Kind kind;
    Operand own;
    Operand other;

    friend bool operator==(const Transfer&, const Transfer&) = default;
};

// Where a rank holds only some of the experts, that operation is alone in its segment, because its
// size is known only once the routes are.
struct Segment {
    std::vector<Op> ops;
    std::vector<Operand> lasting;      // all that is read after the segment
    std::optional<Operand> reduced;    // summed over the stage's ranks after the operations
    std::optional<Transfer> transfer;  // in place of that
};

// A step starts with `hidden` filled in: from the embedding table, or by the same member of the stage
// before. It ends with `result`: `hidden` for the next stage, or this rank's logits.
struct RankProgram {
    std::vector<Slice> slices;
    std::vector<Segment> segments;
    Operand result;
    Range vocabulary;
    int64_t cache_layers = 0;
    int64_t kv_heads = 0;
    int64_t head_size = 0;
    int64_t cache_planes = 2;  // keys and values, or the one latent vector
    int64_t cache_cells = 0;   // of the rank's arena
    Range experts;
    int64_t active_experts = 0;
    int64_t activation_sets = 1;  // two where the halves of a step overlap
    Capacity capacity;

    int64_t max_rows(Rows rows) const {
        return rows == Rows::all || rows == Rows::received ? capacity.batch_tokens : capacity.max_outputs();
    }
    Operand routes(Rows rows) const { return {Value::routes, 2 * active_experts, rows}; }
    // The most times that the rank's experts are chosen in one layer.
    int64_t max_visits(Rows rows) const { return max_rows(rows) * std::min(active_experts, experts.size()); }
    // For an operation on experts: the inputs of the down weights that lie before the rank's own channels,
    // because they share a block with them.
    int64_t leading_zeros(const Op& op) const {
        const Slice& gate = slices[op.index];
        return gate.rows.begin % gate.stride - slices[op.index + 2].columns.begin;
    }
    // The most floats that each value ever holds.
    std::array<int64_t, value_count> value_sizes() const;

    // One head's keys, or its values, for one cell.
    Bytes cell_bytes() const { return static_cast<Bytes>(ggml_row_size(capacity.cache_type, head_size)); }
    Bytes kv_bytes_per_cell() const { return cache_planes * cache_layers * kv_heads * cell_bytes(); }
    Bytes kv_bytes() const { return cache_cells * kv_bytes_per_cell(); }
    Bytes weight_bytes() const;
    Bytes activation_bytes() const;
};

RankProgram lower(const ModelSpec& spec, const Plan& plan, int rank);

}  // namespace inspan
