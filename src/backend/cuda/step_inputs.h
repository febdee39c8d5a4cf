// What the device must know of a step, written where its kernels will look: how many rows are real, each
// token's place in the cache, attention's tiles, and who owns which row.
#pragma once

#include "backend/cuda/gpu.h"
#include "sharding/batch_part.h"
#include "sharding/cuda_memory.h"

namespace inspan::cuda {

// What launches depend on. A captured step has the largest of its kind.
struct LaunchShape {
    int64_t tokens = 0;
    int64_t outputs = 0;
    // Those of the whole stage, which differ where sequences are split.
    int64_t stage_tokens = 0;
    int64_t stage_outputs = 0;
    int tile_rows = 16;
    int64_t tiles = 0;  // of a step that is not captured, known once it is written
    bool captured = false;
};

class StepInputs {
public:
    StepInputs(const ModelConfig& config, const RankProgram& program, const GpuInfo& gpu, Bytes bytes);

    // Of all steps with up to that many tokens in the stage.
    LaunchShape captured_shape(int64_t tokens) const;
    LaunchShape exact_shape(const Batch& batch, const BatchPart* part) const;

    // These fill host memory. `part` may be null if the rank has the whole step.
    void use(const LaunchShape& shape);
    void write(const Batch& batch, const BatchPart* part, int member, uint32_t sequence);
    std::span<Shortlist> shortlists() const;

    void upload(const Stream& stream) const;
    void upload_received(const Stream& stream, int64_t rows) const;

    const LaunchShape& shape() const { return shape_; }
    const InputLayout& layout() const { return layout_; }
    int group() const { return group_; }

    template <class Value = int>
    const Value* on_device(Bytes offset) const {
        return device_.at<Value>(offset);
    }
    const int* count(InputLayout::Count which) const { return on_device(4 * which); }

private:
    void write_owners(const BatchPart& part, int member) const;

    const int group_;
    const int most_tile_rows_;
    const int64_t split_blocks_;
    const int64_t most_outputs_;
    const Memory host_;
    const Memory device_;
    LaunchShape shape_;
    InputLayout layout_;
};

}  // namespace inspan::cuda
