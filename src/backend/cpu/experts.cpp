#include "backend/cpu/experts.h"

#include "kernels/elementwise.h"

namespace inspan {

void CpuExperts::run(const Op& op, const float* input, std::span<const float> routes,
                     std::span<float> output) {
    std::ranges::fill(output, 0.0F);
    visits_ = visits_to(program_.experts, routes, program_.active_experts);
    if (visits_.empty()) return;
    groups_.clear();
    for (int64_t i = 0; i < std::ssize(visits_); ++i) {
        if (i == 0 || visits_[i].expert != visits_[i - 1].expert) groups_.push_back({i, i});
        ++groups_.back().end;
    }
    const int64_t tokens = std::ssize(output) / op.output.width;
    const kernels::Matrix gates = weights_.matrix(op.index);
    const kernels::Matrix ups = weights_.matrix(op.index + 1);
    const kernels::Matrix downs = weights_.matrix(op.index + 2);
    const int64_t zeros = program_.leading_zeros(op);
    group_inputs(gates, input, tokens);
    multiply(op.index, scratch_.gate + zeros, downs.columns);
    if (ups.activation_format() != gates.activation_format()) group_inputs(ups, input, tokens);
    multiply(op.index + 1, scratch_.up + zeros, downs.columns);
    gate(downs, {zeros, zeros + gates.rows});
    add_results(op.index + 2, output);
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
void CpuExperts::multiply(int64_t slice, float* output, int64_t stride) {
    const int64_t rows = program_.slices[slice].outputs();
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
void CpuExperts::gate(const kernels::Matrix& down, Range own_channels) {
    const int64_t least = ThreadPool::least_values / down.columns * std::ssize(groups_) / std::ssize(visits_);
    threads_.share(std::ssize(groups_), least, [&](Range part) {
        for (const Range group : std::span(groups_).subspan(part.begin, part.size())) {
            for (int64_t i = group.begin; i < group.end; ++i) {
                float* gate = scratch_.gate + i * down.columns;
                const float* up = scratch_.up + i * down.columns;
                std::fill(gate, gate + own_channels.begin, 0.0F);
                kernels::swiglu(gate + own_channels.begin, up + own_channels.begin, own_channels.size());
                std::fill(gate + own_channels.end, gate + down.columns, 0.0F);
            }
            kernels::prepare(inputs_of(down, group), scratch_.gate + group.begin * down.columns,
                             {0, group.size()});
        }
    });
}

// A thread takes the same rows of every expert, so no two add to one place, and the order of each sum is
// fixed. It takes them a band at a time, whose results stay in the cache until they are added.
void CpuExperts::add_results(int64_t slice, std::span<float> output) {
    constexpr int64_t band_rows = 8 * kernels::row_group;
    const int64_t width = program_.slices[slice].outputs();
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
                    kernels::add_scaled(&output[visit.token * width + row], visit.weight,
                                        &results[i * band.rows], band.rows);
                }
            }
            ++heartbeat_.beats;
        }
    });
}

}  // namespace inspan
