// Matrix products against ggml's.
#include <hwy/aligned_allocator.h>

#include "kernels/matrix.h"
#include "support/kernels.h"

namespace inspan::test {
namespace {

class ProductKernels : public KernelTest {
protected:
    double product_error(ggml_type type, const std::vector<float>& weights, const std::vector<float>& input,
                         int64_t columns) {
        const int64_t rows = std::ssize(weights) / columns;
        const int64_t tokens = std::ssize(input) / columns;
        ggml_tensor* stored = tensor(type, weights, columns, rows);
        kernels::Matrix matrix{type, rows, columns};
        hwy::AlignedVector<std::byte> packed(matrix.bytes());
        hwy::AlignedVector<std::byte> prepared(kernels::activations_bytes(tokens, columns));
        matrix.data = packed.data();
        kernels::pack_rows(matrix, {0, rows}, static_cast<std::byte*>(stored->data));
        const kernels::Activations activations{matrix.activation_format(), tokens, columns, prepared.data()};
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
};

// ggml rounds the activations of 16-bit products, and the steps of 32-value blocks, where we do not.
const std::vector<std::pair<ggml_type, double>> product_limits = {
    {GGML_TYPE_F32, 1e-11}, {GGML_TYPE_F16, 1e-6},  {GGML_TYPE_BF16, 3e-5}, {GGML_TYPE_Q4_0, 1e-6},
    {GGML_TYPE_Q5_0, 1e-6}, {GGML_TYPE_Q8_0, 1e-6}, {GGML_TYPE_Q4_K, 1e-6}, {GGML_TYPE_Q5_K, 1e-6},
    {GGML_TYPE_Q6_K, 1e-6}, {GGML_TYPE_Q3_K, 3e-4}, {GGML_TYPE_Q5_1, 3e-4}};

TEST_P(ProductKernels, Multiply) {
    for (const auto& [type, limit] : product_limits) {
        for (const auto& [rows, tokens] : {std::pair{77, 1}, {5, 3}, {32, 33}, {45, 70}}) {
            const int64_t columns =
                ggml_blck_size(type) * (ggml_is_quantized(type) ? 1 + random() % 5 : 20 + random() % 90);
            EXPECT_LT(product_error(type, noise(rows * columns), noise(tokens * columns), columns), limit)
                << ggml_type_name(type) << " " << rows << "×" << columns << " by " << tokens;
        }
    }
}

TEST_P(ProductKernels, MultiplyManyLongRowsInSeveralPasses) {
    EXPECT_LT(product_error(GGML_TYPE_Q4_K, noise(40 * 8192), noise(100 * 8192), 8192), 1e-6);
}

// Every weight and every input at its extreme is where 16-bit sums would saturate.
TEST_P(ProductKernels, MultiplyExtremesWithoutOverflow) {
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

ON_EACH_INSTRUCTION_SET(ProductKernels);

}  // namespace
}  // namespace inspan::test
