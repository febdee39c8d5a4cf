#include "backend/cpu/experts.h"

#include "kernels/elementwise.h"

namespace inspan {

using ops::Experts;

void CpuExperts::run(const RankNode& node, const float* input, std::span<const float> routes,
                     std::span<float> output) {
    std::ranges::fill(output, 0.0F);
    visits_ = visits_to(graph_.experts, routes, node.as<Experts>()->routing.active);
    if (visits_.empty()) return;
    groups_.clear();
    for (int64_t i = 0; i < std::ssize(visits_); ++i) {
        if (i == 0 || visits_[i].expert != visits_[i - 1].expert) groups_.push_back({i, i});
        ++groups_.back().end;
    }
    const int64_t tokens = std::ssize(output) / node.width;
    const kernels::Matrix gates = weights_.matrix(node.slices[Experts::gate]);
    const kernels::Matrix ups = weights_.matrix(node.slices[Experts::up]);
    const Slice& downs = graph_.slice(node, Experts::down);
    const int64_t zeros = Experts::leading_zeros(graph_.slice(node, Experts::gate), downs);
    group_inputs(gates, input, tokens);
    multiply(node.slices[Experts::gate], scratch_.gate + zeros, downs.inputs());
    if (ups.activation_format() != gates.activation_format()) group_inputs(ups, input, tokens);
    multiply(node.slices[Experts::up], scratch_.up + zeros, downs.inputs());
    gate(node, {zeros, zeros + gates.rows});
    add_results(node, output);
}

void CpuExperts::add_bias(int slice, const Visit& visit, int64_t first, std::span<float> values) const {
    if (slice == no_slice) return;
    kernels::add(values.data(), weights_.vector(slice) + visit.expert * graph_.slices[slice].inputs() + first,
                 std::ssize(values));
}

kernels::Activations CpuExperts::inputs_of(const kernels::Matrix& matrix, Range visits) const {
    return {matrix.activation_format(), visits.size(), matrix.columns,
            scratch_.grouped + kernels::activations_bytes(visits.begin, matrix.columns)};
}

void CpuExperts::group_inputs(const kernels::Matrix& matrix, const float* input, int64_t tokens) {
    const kernels::Activations all{matrix.activation_format(), tokens, matrix.columns, scratch_.prepared};
    const int64_t least = ThreadPool::least_values / matrix.columns;
    threads_.share(tokens, least, [&](Range part) { kernels::prepare(all, input, part); });
    threads_.share(
        std::ssize(groups_), 4 * least * std::ssize(groups_) / std::ssize(visits_), [&](Range part) {
            for (const Range group : std::span(groups_).subspan(part.begin, part.size())) {
                for (int64_t i = 0; i < group.size(); ++i)
                    kernels::copy_token(all, visits_[group.begin + i].token, inputs_of(matrix, group), i);
            }
        });
}

// The rows of all the experts that have visits are shared out together.
void CpuExperts::multiply(int slice, float* output, int64_t stride) {
    const int64_t rows = graph_.slices[slice].outputs();
    const int64_t strips = divide_up(rows, kernels::row_group);
    threads_.share(std::ssize(groups_) * strips, 1, [&](Range part) {
        for (int64_t index = part.begin / strips; index * strips < part.end; ++index, ++heartbeat_.beats) {
            const Range group = groups_[index];
            const kernels::Matrix matrix = weights_.matrix(slice, visits_[group.begin].expert);
            const Range own =
                Range{part.begin - index * strips, part.end - index * strips}.scaled(kernels::row_group);
            kernels::multiply(matrix, inputs_of(matrix, group),
                              {std::max<int64_t>(own.begin, 0), std::min(own.end, rows)},
                              output + group.begin * stride, stride);
        }
    });
}

// Leaves the inputs of the down weights. Their blocks at the edges may also cover a neighbour's channels.
void CpuExperts::gate(const RankNode& node, Range own_channels) {
    const kernels::Matrix down = weights_.matrix(node.slices[Experts::down]);
    const Gating gating = node.as<Experts>()->gating;
    const int64_t least = ThreadPool::least_values / down.columns * std::ssize(groups_) / std::ssize(visits_);
    threads_.share(std::ssize(groups_), least, [&](Range part) {
        for (const Range group : std::span(groups_).subspan(part.begin, part.size())) {
            for (int64_t i = group.begin; i < group.end; ++i) {
                float* gate = scratch_.gate + i * down.columns;
                const std::span gates(gate + own_channels.begin, own_channels.size());
                const std::span ups(scratch_.up + i * down.columns + own_channels.begin, gates.size());
                add_bias(node.slices[Experts::gate_bias], visits_[i], 0, gates);
                add_bias(node.slices[Experts::up_bias], visits_[i], 0, ups);
                std::fill(gate, gate + own_channels.begin, 0.0F);
                kernels::gate(gating, gates.data(), ups.data(), own_channels.size(), gates.data());
                std::fill(gate + own_channels.end, gate + down.columns, 0.0F);
            }
            kernels::prepare(inputs_of(down, group), scratch_.gate + group.begin * down.columns,
                             {0, group.size()});
        }
    });
}

// A thread takes the same rows of every expert, so no two add to one place, and the order of each sum is
// fixed. It takes them a band at a time, whose results stay in the cache until they are added.
void CpuExperts::add_results(const RankNode& node, std::span<float> output) {
    constexpr int64_t band_rows = 8 * kernels::row_group;
    const int slice = node.slices[Experts::down];
    const int64_t width = node.width;
    threads_.share(divide_up(width, kernels::row_group), 1, [&](Range strips) {
        const int64_t end = std::min(width, strips.end * kernels::row_group);
        thread_local std::vector<float> results;
        for (const Range group : groups_) {
            results.resize(std::max<size_t>(results.size(), group.size() * band_rows));
            const kernels::Matrix matrix = weights_.matrix(slice, visits_[group.begin].expert);
            for (int64_t row = strips.begin * kernels::row_group; row < end; row += band_rows) {
                const kernels::Matrix band = matrix.part({row, std::min(row + band_rows, end)});
                kernels::multiply(band, inputs_of(matrix, group), {0, band.rows}, results.data());
                for (int64_t i = 0; i < group.size(); ++i) {
                    const Visit& visit = visits_[group.begin + i];
                    const std::span own(&results[i * band.rows], band.rows);
                    add_bias(node.slices[Experts::down_bias], visit, row, own);
                    kernels::add_scaled(&output[visit.token * width + row], visit.weight, own.data(),
                                        band.rows);
                }
            }
            ++heartbeat_.beats;
        }
    });
}

}  // namespace inspan
