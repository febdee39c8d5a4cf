#include "backend/cpu/attention.h"

#include <cmath>
#include <cstring>

#include "kernels/elementwise.h"

namespace inspan {

CpuAttention::CpuAttention(const Assignment& assignment, ThreadPool& thread_pool, std::byte* pool)
    : program_(assignment.program),
      config_(assignment.model.spec().config),
      heartbeat_(assignment.heartbeat),
      threads_(thread_pool),
      rotation_(rotation_of(config_)),
      score_scale_(config_.score_scale()),
      pool_(pool),
      plane_bytes_(program_.cache_cells * program_.cell_bytes()) {}

void CpuAttention::begin(const Batch& batch) {
    batch_ = &batch;
    for (const CellCopy& copy : batch.copies) copy_cells(copy);
    angles_.clear();
    for (const Run& run : batch.runs) {
        for (int64_t i = 0; i < run.tokens; ++i) add_angles(run.position + i);
    }
}

void CpuAttention::copy_cells(const CellCopy& copy) {
    const Bytes cell = program_.cell_bytes();
    threads_.share(program_.kv_bytes() / plane_bytes_, 1, [&](Range planes) {
        for (int64_t i = planes.begin; i < planes.end; ++i, ++heartbeat_.beats) {
            std::byte* plane = pool_ + i * plane_bytes_;
            std::memcpy(plane + copy.to * cell, plane + copy.from * cell, copy.cells * cell);
        }
    });
}

// Appends one token's cosines and signed sines, as kernels::rotate takes them.
void CpuAttention::add_angles(int64_t position) {
    const int64_t size = config_.rotated_size();
    angles_.resize(angles_.size() + 2 * size);
    float* const cosines = &angles_[angles_.size() - 2 * size];
    float* const sines = cosines + size;
    const double ratio = std::pow(config_.rope.base, -2.0 / size);
    auto unscaled = static_cast<double>(position);
    for (int64_t pair = 0; pair < size / 2; ++pair, unscaled *= ratio) {
        const int64_t first = adjacent_pairs() ? 2 * pair : pair;
        const int64_t second = first + (adjacent_pairs() ? 1 : size / 2);
        const double angle = unscaled / rotation_.divisors[pair];
        cosines[first] = cosines[second] = std::cos(angle) * rotation_.magnitude;
        sines[second] = std::sin(angle) * rotation_.magnitude;
        sines[first] = -sines[second];
    }
}

void CpuAttention::rotate(int64_t token, float* values) const {
    const int64_t size = config_.rotated_size();
    const float* cosines = &angles_[token * 2 * size];
    kernels::rotate(values, cosines, cosines + size, size, adjacent_pairs());
}

kernels::HeadCache CpuAttention::head_cache(int64_t layer, int64_t head, const Run& run) const {
    std::byte* keys = pool_ + program_.cache_planes * (layer * program_.kv_heads + head) * plane_bytes_ +
                      run.first_cell * program_.cell_bytes();
    return {program_.capacity.cache_type,
            program_.head_size,
            keys,
            config_.is_latent() ? nullptr : keys + plane_bytes_,
            config_.attended_size(),
            score_scale_};
}

void CpuAttention::store(int64_t layer, int64_t head, const float* keys, const float* values) const {
    std::vector<float> joined(config_.is_latent() ? program_.head_size : 0);
    int64_t index = head;
    for (const Run& run : batch_->runs) {
        const kernels::HeadCache cache = head_cache(layer, head, run);
        for (int64_t i = 0; i < run.tokens; ++i, index += program_.kv_heads) {
            const float* key = keys + index * config_.rotated_size();
            const float* value = values + index * cache.value_size;
            if (config_.is_latent()) {
                std::copy_n(key, config_.rotated_size(), std::copy_n(value, cache.value_size, joined.data()));
                key = joined.data();
            }
            kernels::store_position(cache, run.position + i, key, value);
        }
    }
}

void CpuAttention::attend(int64_t layer, const float* queries, int64_t query_width, const float* keys,
                          const float* values, float* output) {
    const int64_t tokens = std::ssize(batch_->tokens);
    threads_.share(program_.kv_heads, ThreadPool::least_values / (tokens * program_.head_size),
                   [&](Range heads) {
                       for (int64_t head = heads.begin; head < heads.end; ++head)
                           store(layer, head, keys, values);
                   });
    constexpr int64_t task_tokens = 32;
    const int64_t heads = query_width / program_.head_size;
    const int64_t group = heads / program_.kv_heads;
    // Heads that share a KV head share the work of reading it, so they part only if threads would idle.
    const int64_t whole_tasks = program_.kv_heads * std::max(std::ssize(batch_->runs), tokens / task_tokens);
    const int64_t parts = std::min(divide_up(group, 4), divide_up(threads_.size(), whole_tasks));
    std::vector<std::pair<kernels::HeadCache, kernels::Queries>> tasks;
    for (int64_t part = 0; part < program_.kv_heads * parts; ++part) {
        const Range own = Range{0, heads}.part(part, program_.kv_heads * parts);
        int64_t token = 0;
        for (const Run& run : batch_->runs) {
            for (int64_t i = 0; i < run.tokens; i += task_tokens) {
                const int64_t index = (token + i) * heads + own.begin;
                tasks.emplace_back(
                    head_cache(layer, part / parts, run),
                    kernels::Queries{queries + index * program_.head_size,
                                     output + index * config_.attended_size(), query_width, own.size(),
                                     std::min(task_tokens, run.tokens - i), run.position + i});
            }
            token += run.tokens;
        }
    }
    threads_.share(std::ssize(tasks), 1, [&](Range part) {
        for (int64_t i = part.begin; i < part.end; ++i, ++heartbeat_.beats)
            kernels::attend(tasks[i].first, tasks[i].second);
    });
}

}  // namespace inspan
