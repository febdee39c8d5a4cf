// A program as ggml graphs, one for each segment, for all batches of one shape. Experts are left
// to HeldExperts unless the rank has them all.
#pragma once

#include <map>
#include <vector>

#include "backend/ggml/expert_nodes.h"

namespace inspan {

// All that the graphs depend on. Lengths are rounded up to pages, so 256 decode steps share a shape.
struct RunShape {
    int64_t first_cell;
    int64_t cells;
    int64_t tokens;
    bool wants_logits;

    friend bool operator==(const RunShape&, const RunShape&) = default;
};
std::vector<RunShape> shape_of(const Batch& batch);

class StepGraphs {
public:
    // Asks the device about every node, and throws if there is one that it cannot run.
    StepGraphs(const Assignment& assignment, const GpuMemory& memory, ggml_backend_t backend,
               const Batch& batch, const RowCounts& rows, bool narrows);

    const std::vector<RunShape>& shape() const { return shape_; }
    const RowCounts& rows() const { return rows_; }
    bool uses_flash_attention() const { return flash_; }

    // Sets the positions, cells and masks of a batch of this shape.
    void set_inputs(const Batch& batch) const;
    ggml_cgraph* graph(size_t segment) const { return graphs_[segment]; }
    // Where an operand lives between segments: as floats, or as bf16 if it is a term that is narrowed.
    ggml_tensor* home(const Operand& operand) const { return homes_.at({operand.value, operand.rows}); }

private:
    void declare_inputs(bool narrows);
    void build(const Segment& segment);
    void allocate();
    ggml_tensor* current(const Operand& operand) const;
    ggml_tensor* translate(const Op& op);
    ggml_tensor* rotate(ggml_tensor* heads);
    ggml_tensor* multiply_heads(const Op& op);
    ggml_tensor* attend(const Op& op);
    ggml_tensor* attend_run(ggml_tensor* queries, int64_t layer, size_t run);
    ggml_tensor* join(std::span<ggml_tensor* const> parts);

    const RankProgram& program_;
    const ModelConfig& config_;
    const GpuMemory& memory_;
    ggml_backend_t backend_;
    std::vector<RunShape> shape_;
    RowCounts rows_;
    float rope_magnitude_;
    bool flash_ = true;

    TensorBuffer inputs_;
    ggml_tensor* positions_ = nullptr;
    ggml_tensor* cells_ = nullptr;
    ggml_tensor* output_rows_ = nullptr;
    std::vector<ggml_tensor*> masks_;
    std::map<std::pair<Value, Rows>, ggml_tensor*> homes_;

    std::vector<ggml_context_ptr> contexts_;
    std::vector<ggml_cgraph*> graphs_;
    ggml_gallocr_ptr allocator_;
    ggml_context* context_ = nullptr;         // of the segment being built
    std::map<Value, ggml_tensor*> computed_;  // likewise
    RouteNodes routes_;                       // of the layer being built
};

}  // namespace inspan
