// What depends on a token's position, on the CPU: rotation, the KV pool, and attention over it.
#pragma once

#include <vector>

#include "backend/executor.h"
#include "backend/thread_pool.h"
#include "kernels/attention.h"

namespace inspan {

class CpuAttention {
public:
    // `pool` has the program's KV bytes, and the kernels' slack after them.
    CpuAttention(const Assignment& assignment, ThreadPool& thread_pool, std::byte* pool);

    // Also makes the batch's copies. `batch` must stay alive until the next call.
    void begin(const Batch& batch);

    // Turns rotated_size() values of one of the batch's tokens.
    void rotate(int64_t token, float* values) const;

    // All four have a row for each token; `query_width` is that of the queries.
    void attend(int64_t layer, const float* queries, int64_t query_width, const float* keys,
                const float* values, float* output);

private:
    kernels::HeadCache head_cache(int64_t layer, int64_t head, const Run& run) const;
    void store(int64_t layer, int64_t head, const float* keys, const float* values) const;
    void copy_cells(const CellCopy& copy);
    void add_angles(int64_t position);
    bool adjacent_pairs() const { return config_.architecture->rope_pairs == RopePairs::adjacent; }

    const RankProgram& program_;
    const ModelConfig& config_;
    Heartbeat& heartbeat_;
    ThreadPool& threads_;
    const Rotation rotation_;
    const float score_scale_;
    std::byte* pool_;  // [layer][KV head][plane][cell]
    const Bytes plane_bytes_;
    std::vector<float> angles_;
    const Batch* batch_ = nullptr;
};

}  // namespace inspan
