// Runs a test of the CPU's kernels on every instruction set that this machine has, with ggml as the judge.
#pragma once

#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <gtest/gtest.h>

#include <random>

#include "base/relative_error.h"
#include "base/units.h"
#include "kernels/instruction_set.h"

#define ON_EACH_INSTRUCTION_SET(suite)                                                    \
    INSTANTIATE_TEST_SUITE_P(Each, suite, testing::ValuesIn(kernels::instruction_sets()), \
                             [](const auto& each) { return each.param; })

namespace inspan::test {

class KernelTest : public testing::TestWithParam<std::string> {
protected:
    void SetUp() override { kernels::use_instruction_set(GetParam()); }
    void TearDown() override { kernels::use_instruction_set(kernels::instruction_sets().front()); }

    std::vector<float> noise(int64_t count, float deviation = 1) {
        std::vector<float> values(count);
        for (float& value : values) value = std::normal_distribution<float>(0, deviation)(random);
        return values;
    }

    ggml_tensor* tensor(ggml_type type, const std::vector<float>& values, int64_t columns, int64_t rows = 1,
                        int64_t planes = 1) {
        ggml_tensor* result = ggml_new_tensor_3d(context(), type, columns, rows, planes);
        // The coarsest types insist on an importance for each column.
        const std::vector<float> importance(columns, 1);
        ggml_quantize_chunk(type, values.data(), result->data, 0, rows * planes, columns,
                            ggml_quantize_requires_imatrix(type) ? importance.data() : nullptr);
        return result;
    }

    std::span<const float> compute(ggml_tensor* result) {
        ggml_cgraph* graph = ggml_new_graph_custom(context(), 16, false);
        ggml_build_forward_expand(graph, result);
        ggml_graph_compute_with_ctx(context(), graph, 1);
        return {ggml_get_data_f32(result), static_cast<size_t>(ggml_nelements(result))};
    }

    ggml_context* context() const { return owner.get(); }

    ggml_context_ptr owner{ggml_init({256 * mebibyte, nullptr, false})};
    std::mt19937 random{1};
};

}  // namespace inspan::test
