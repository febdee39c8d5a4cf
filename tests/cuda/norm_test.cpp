// add_norm on one GPU: the sum over experts, the residual, the bias and the RMS norm.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "comparisons.h"
#include "emulator.h"

namespace inspan::cuda::test {
namespace {

constexpr float epsilon = 0.01F;
constexpr int rows = 3;
constexpr int active = 3;
constexpr ExpertRange held{1, 4};

// What a launch has, a bit for each.
enum Part { dense = 1, experts = 2, stream = 4, stream_rows = 8, bias = 16, norm = 32, all_parts = 63 };

class AddingAndNorming : public testing::Test {
protected:
    // Visits to experts that are not held have no results.
    Term add_experts(Arrays& arrays, Table& sums, int width) {
        const Floats table = random.routes(rows, active, 6);
        Floats results = random.floats(rows * active * width);
        for (int visit = 0; visit < rows * active; ++visit) {
            const float* route = &table[visit / active * active + visit];
            const std::span own = std::span(results).subspan(visit * width, width);
            if (route[0] < held.begin || route[0] >= held.end) {
                std::ranges::fill(own, NAN);
            } else {
                for (int i = 0; i < width; ++i) sums[visit / active][i] += route[active] * own[i];
            }
        }
        return {nullptr, arrays.put(results), {arrays.put(table), active, held}};
    }

    float* add_rows(Arrays& arrays, Table& sums, const std::vector<int>& sources) {
        const auto width = std::ssize(sums[0]);
        const Floats values = random.floats((std::ranges::max(sources) + 1) * width);
        for (int64_t i = 0; i < rows * width; ++i)
            sums[i / width][i % width] += values[sources[i / width] * width + i % width];
        return arrays.put(values);
    }

    static Table normed(Table sums, const Floats& weight) {
        for (Floats& row : sums) {
            const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
            for (size_t i = 0; i < row.size(); ++i)
                row[i] *= weight[i] / std::sqrt(squares / row.size() + epsilon);
        }
        return sums;
    }

    void check(int width, int parts) {
        SCOPED_TRACE(fmt::format("width {}, parts {:06b}", width, parts));
        const auto has = [&](Part part) { return (parts & part) != 0; };
        const std::vector<int> same{0, 1, 2}, picked{4, 0, 2};
        Arrays arrays(gpu);
        Table sums(rows, Floats(width));
        AddNorm launch{.rows = arrays.count(rows), .width = width, .epsilon = epsilon};
        if (has(experts)) launch.term = add_experts(arrays, sums, width);
        if (has(dense)) launch.term.dense = add_rows(arrays, sums, same);
        if (has(stream)) launch.stream = add_rows(arrays, sums, has(stream_rows) ? picked : same);
        if (has(stream_rows)) launch.stream_rows = arrays.put(picked);
        if (has(bias)) launch.bias = add_rows(arrays, sums, {0, 0, 0});
        // With nothing to add, the stream is only read.
        if ((parts & ~stream_rows) != (stream | norm)) launch.updated = arrays.poisoned((rows + 1) * width);
        const Floats weight = random.floats(has(norm) ? width : 0, 0.5F, 1);
        launch.weight = arrays.put(weight);
        launch.plain = arrays.poisoned((rows + 1) * width);
        launch.normed = arrays.activations(rows + 1, width);
        gpu.add_norm(launch, rows + 1);
        if (launch.updated != nullptr) expect_rows(arrays.get(launch.updated), width, sums, float_limit);
        const Table expected = has(norm) ? normed(sums, weight) : Table();
        expect_rows(arrays.get(launch.plain), width, expected, float_limit);
        expect_activations(arrays, launch.normed, expected, float_limit);
    }

    const Gpu& gpu = first_gpu();
    Random random{7};
};

TEST_F(AddingAndNorming, WithAnyPartMissing) {
    for (int parts = 0; parts <= all_parts; ++parts) check(100 + random.below(200), parts);
}

TEST_F(AddingAndNorming, RowsOfAnyWidth) {
    for (const int width : {5, 32, 127, 128, 130, 4096, 4099, 7168, 16384}) {
        check(width, all_parts);
        check(width, stream | norm);
    }
}

TEST_F(AddingAndNorming, InPlace) {
    constexpr int width = 4500;
    Arrays arrays(gpu);
    Table sums(rows, Floats(width));
    float* values = add_rows(arrays, sums, {0, 1, 2});
    const Floats weight = random.floats(width);
    const AddNorm launch{.term = {add_rows(arrays, sums, {0, 1, 2})},
                         .stream = values,
                         .updated = values,
                         .weight = arrays.put(weight),
                         .normed = arrays.activations(rows, width),
                         .rows = arrays.count(rows),
                         .width = width,
                         .epsilon = epsilon};
    gpu.add_norm(launch, rows);
    expect_rows(arrays.get(values), width, sums, float_limit);
    expect_activations(arrays, launch.normed, normed(sums, weight), float_limit);
}

using AddingAndNormingInEmulator = AddingAndNorming;

TEST_F(AddingAndNormingInEmulator, FailsWithoutTheBarrierOfItsSum) {
    expect_fault_to_show("no barrier:add_norm:2", [&] { check(1024, all_parts); });
}

}  // namespace
}  // namespace inspan::cuda::test
