// Every kernel against ggml's own operations, on every instruction set that this machine runs.
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <cstring>
#include <random>

#include "backend/cpu/pages.h"
#include "formats/quant.h"
#include "kernels/attention.h"
#include "kernels/elementwise.h"
#include "kernels/instruction_set.h"
#include "kernels/matrix.h"
#include "kernels/wire_codec.h"
#include "support/models.h"

namespace inspan::test {
namespace {

class Kernels : public testing::TestWithParam<std::string> {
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
        encode_rows(type, values, columns, static_cast<std::byte*>(result->data));
        return result;
    }

    std::span<const float> compute(ggml_tensor* result) {
        ggml_cgraph* graph = ggml_new_graph_custom(context(), 16, false);
        ggml_build_forward_expand(graph, result);
        ggml_graph_compute_with_ctx(context(), graph, 1);
        return {ggml_get_data_f32(result), static_cast<size_t>(ggml_nelements(result))};
    }

    double product_error(ggml_type type, const std::vector<float>& weights, const std::vector<float>& input,
                         int64_t columns) {
        const int64_t rows = std::ssize(weights) / columns;
        const int64_t tokens = std::ssize(input) / columns;
        ggml_tensor* stored = tensor(type, weights, columns, rows);
        kernels::Matrix matrix{type, rows, columns};
        Pages pages(matrix.bytes() + kernels::activations_bytes(tokens, columns) + 64, Pages::Size::small);
        matrix.data = pages.take(matrix.bytes());
        kernels::pack_rows(matrix, {0, rows}, static_cast<std::byte*>(stored->data));
        const kernels::Activations activations{matrix.activation_format(), tokens, columns,
                                               pages.take(kernels::activations_bytes(tokens, columns))};
        kernels::prepare(activations, input.data(), {0, tokens});
        std::vector<float> output(tokens * rows + 1, 7);
        for (int64_t row = 0; row < rows; row += kernels::row_group) {
            kernels::multiply(matrix, activations, {row, std::min(row + kernels::row_group, rows)},
                              output.data());
        }
        EXPECT_EQ(output.back(), 7) << "wrote past the end";
        output.pop_back();
        return relative_error(
            output, compute(ggml_mul_mat(context(), stored, tensor(GGML_TYPE_F32, input, columns, tokens))));
    }

    ggml_context* context() const { return owner.get(); }

    ggml_context_ptr owner{ggml_init({256 * mebibyte, nullptr, false})};
    std::mt19937 random{1};
};

// ggml rounds the activations of 16-bit products, and the steps of 32-value blocks, where we do not.
const std::vector<std::pair<ggml_type, double>> product_limits = {
    {GGML_TYPE_F32, 1e-11}, {GGML_TYPE_F16, 1e-6},  {GGML_TYPE_BF16, 3e-5}, {GGML_TYPE_Q4_0, 1e-6},
    {GGML_TYPE_Q5_0, 1e-6}, {GGML_TYPE_Q8_0, 1e-6}, {GGML_TYPE_Q4_K, 1e-6}, {GGML_TYPE_Q5_K, 1e-6},
    {GGML_TYPE_Q6_K, 1e-6}, {GGML_TYPE_Q3_K, 3e-4}, {GGML_TYPE_Q5_1, 3e-4}};

TEST_P(Kernels, Multiply) {
    for (const auto& [type, limit] : product_limits) {
        for (const auto& [rows, tokens] : {std::pair{77, 1}, {5, 3}, {32, 33}, {45, 70}}) {
            const int64_t columns =
                ggml_blck_size(type) * (ggml_is_quantized(type) ? 1 + random() % 5 : 20 + random() % 90);
            EXPECT_LT(product_error(type, noise(rows * columns), noise(tokens * columns), columns), limit)
                << ggml_type_name(type) << " " << rows << "×" << columns << " by " << tokens;
        }
    }
}

TEST_P(Kernels, MultiplyManyLongRowsInSeveralPasses) {
    EXPECT_LT(product_error(GGML_TYPE_Q4_K, noise(40 * 8192), noise(100 * 8192), 8192), 1e-6);
}

// Every weight and every input at its extreme is where 16-bit sums would saturate.
TEST_P(Kernels, MultiplyExtremesWithoutOverflow) {
    for (const auto& [type, limit] : product_limits) {
        for (const float sign : {1.0F, -1.0F}) {
            std::vector<float> weights(2 * 256);
            for (size_t i = 0; i < weights.size(); ++i)
                weights[i] = (i % 16 == 0 ? -1.0F : 0.99F) * (i < 256 ? 1.0F : -1.0F);
            EXPECT_LT(product_error(type, weights, std::vector<float>(256, sign), 256), limit)
                << ggml_type_name(type);
        }
    }
}

TEST_P(Kernels, Attend) {
    struct Case {
        ggml_type type;
        int64_t size, heads, positions, tokens;
        int64_t latent = 0;  // if not 0, the values are that much of each key
    };
    for (const auto [type, size, heads, positions, tokens, latent] : {Case{GGML_TYPE_F16, 64, 4, 200, 1},
                                                                      {GGML_TYPE_F16, 10, 3, 70, 70},
                                                                      {GGML_TYPE_F16, 128, 1, 1, 1},
                                                                      {GGML_TYPE_F16, 128, 7, 192, 1},
                                                                      {GGML_TYPE_F16, 64, 2, 128, 4},
                                                                      {GGML_TYPE_Q8_0, 96, 5, 131, 40},
                                                                      {GGML_TYPE_F16, 576, 5, 150, 3, 512},
                                                                      {GGML_TYPE_F16, 22, 3, 70, 70, 18},
                                                                      {GGML_TYPE_Q8_0, 96, 2, 131, 9, 64}}) {
        const std::vector<float> keys = noise(positions * size);
        const std::vector<float> values = latent > 0 ? keys : noise(positions * size);
        const int64_t value_size = latent > 0 ? latent : size;
        const std::vector<float> queries = noise(tokens * heads * size, 3);
        // The rest of the extent holds another sequence's leftovers, here NaN.
        const size_t plane = ggml_row_size(type, size) * round_up(positions, kernels::key_tile);
        std::vector<std::byte> pool(2 * plane + kernels::cache_slack_bytes, std::byte{0xFF});
        const kernels::HeadCache cache{type, size, pool.data(), latent > 0 ? nullptr : pool.data() + plane,
                                       value_size};
        for (int64_t i = 0; i < positions; ++i)
            kernels::store_position(cache, i, &keys[i * size], &values[i * size]);
        std::vector<float> output(tokens * heads * value_size);
        kernels::attend(cache,
                        {queries.data(), output.data(), heads * size, heads, tokens, positions - tokens});

        const auto as_stored = [&](const std::vector<float>& exact) {
            return ggml_cast(context(), tensor(type, exact, size, positions), GGML_TYPE_F32);
        };
        ggml_tensor* by_head =
            ggml_permute(context(), tensor(GGML_TYPE_F32, queries, size, heads, tokens), 0, 2, 1, 3);
        ggml_tensor* scores = ggml_diag_mask_inf(context(), ggml_mul_mat(context(), as_stored(keys), by_head),
                                                 positions - tokens);
        ggml_tensor* weights = ggml_soft_max_ext(context(), scores, nullptr, 1 / std::sqrt(float(size)), 0);
        ggml_tensor* used =
            ggml_view_2d(context(), as_stored(values), value_size, positions, size * sizeof(float), 0);
        ggml_tensor* mixed =
            ggml_mul_mat(context(), ggml_cont(context(), ggml_transpose(context(), used)), weights);
        EXPECT_LT(
            relative_error(output, compute(ggml_cont(context(), ggml_permute(context(), mixed, 0, 2, 1, 3)))),
            1e-8)
            << size;
    }
}

TEST_P(Kernels, NormaliseAddAndGate) {
    for (const int64_t count : {1, 15, 64, 333}) {
        const std::vector<float> a = noise(count, count == 64 ? 100 : 3);
        const std::vector<float> b = noise(count);
        ggml_tensor* first = tensor(GGML_TYPE_F32, a, count);
        ggml_tensor* second = tensor(GGML_TYPE_F32, b, count);
        std::vector<float> output(count);
        kernels::rms_norm(a.data(), b.data(), count, 1e-2F, output.data());
        EXPECT_LT(relative_error(
                      output, compute(ggml_mul(context(), ggml_rms_norm(context(), first, 1e-2F), second))),
                  1e-12);
        kernels::add((output = a).data(), b.data(), count);
        EXPECT_EQ(relative_error(output, compute(ggml_add(context(), first, second))), 0);
        kernels::swiglu((output = a).data(), b.data(), count);
        EXPECT_LT(relative_error(output, compute(ggml_swiglu_split(context(), first, second))), 1e-12);
    }
}

TEST_P(Kernels, Rotate) {
    for (const int size : {2, 10, 64, 88}) {
        for (const bool adjacent : {true, false}) {
            std::vector<float> head = noise(size);
            ggml_tensor* rotated =
                ggml_rope(context(), tensor(GGML_TYPE_F32, head, size), ggml_new_i32(context(), 9), size,
                          adjacent ? 0 : GGML_ROPE_TYPE_NEOX);
            std::vector<float> cosines(size);
            std::vector<float> sines(size);
            for (int i = 0; i < size; ++i) {
                const double angle = 9 * std::pow(10000.0, -2.0 * (adjacent ? i / 2 : i % (size / 2)) / size);
                cosines[i] = std::cos(angle);
                sines[i] = std::sin(angle) * ((adjacent ? i % 2 == 0 : i < size / 2) ? -1 : 1);
            }
            kernels::rotate(head.data(), cosines.data(), sines.data(), size, adjacent);
            EXPECT_LT(relative_error(head, compute(rotated)), 1e-10) << size;
        }
    }
}

TEST_P(Kernels, WireFormatsKeepValuesBeyondTheRangeOfF16) {
    for (const auto& [wire, limit] : {std::pair{Wire::f32, 0.0}, {Wire::bf16, 1e-5}, {Wire::q8, 1e-4}}) {
        for (const int64_t count : {7, 32, 1001}) {
            const std::vector<float> values = noise(count, 1e7F);
            std::vector<std::byte> bytes(wire_bytes(wire, count) + 1, std::byte{7});
            kernels::encode(wire, values, bytes.data());
            EXPECT_EQ(bytes.back(), std::byte{7});
            std::vector<float> decoded(count, 1);
            kernels::decode(wire, bytes.data(), decoded, false);
            kernels::decode(wire, bytes.data(), decoded, true);
            for (float& value : decoded) value /= 2;
            EXPECT_LE(relative_error(decoded, values), limit) << wire_name(wire) << " " << count;
        }
    }
}

INSTANTIATE_TEST_SUITE_P(Each, Kernels, testing::ValuesIn(kernels::instruction_sets()),
                         [](const auto& each) { return each.param; });

}  // namespace
}  // namespace inspan::test
