// The kernels that take rows one by one: prepare and add_bias.
#include <gtest/gtest.h>

#include "comparisons.h"

namespace inspan::cuda::test {
namespace {

TEST(Rows, ArePreparedInEveryForm) {
    const Gpu& gpu = first_gpu();
    Random random(1);
    for (const int width : {1, 3, 32, 45, 512, 515, 1100}) {
        for (const bool gated : {false, true}) {
            const int lead = random.below(2) * random.below(70);
            const int stride = width + random.below(3);
            const int rows_per_token = 1 + random.below(3);
            const int rows = 2 * rows_per_token;
            SCOPED_TRACE(fmt::format("width {}, stride {}, lead {}, gated {}", width, stride, lead, gated));
            const Floats source = random.floats((rows - 1) * stride + width, 6);
            const Floats up = gated ? random.floats(std::ssize(source)) : Floats();
            Table expected(rows, Floats(width));
            for (int i = 0; i < rows * width; ++i) {
                const int place = i / width * stride + i % width;
                expected[i / width][i % width] =
                    gated ? gated_value(source[place], up[place]) : source[place];
            }
            Arrays arrays(gpu);
            const Activations output = arrays.activations(3 * rows_per_token, lead + width);
            gpu.prepare({arrays.put(source), arrays.put(up), arrays.count(2), output, rows_per_token, stride,
                         width, lead},
                        3);
            expect_activations(arrays, output, expected, float_limit, lead);
        }
    }
}

TEST(Rows, KeepZerosAndExtremeGatesFinite) {
    const Gpu& gpu = first_gpu();
    Arrays arrays(gpu);
    const Floats gates{0, 0, 0, 0, -1e4F, -100, 100, 1e4F};
    const Activations output = arrays.activations(2, 4);
    gpu.prepare({arrays.put(gates), arrays.put(Floats(8, 2)), arrays.count(2), output, 1, 4, 4}, 2);
    expect_activations(arrays, output, {{0, 0, 0, 0}, {0, 0, 200, 2e4F}}, float_limit);
}

TEST(Rows, GetTheirBias) {
    const Gpu& gpu = first_gpu();
    Random random(2);
    for (const int width : {1, 6, 128, 513, 1030}) {
        const Floats values = random.floats(3 * width);
        const Floats bias = random.floats(width);
        Floats expected = values;
        for (int i = 0; i < 3 * width; ++i) expected[i] += bias[i % width];
        Arrays arrays(gpu);
        float* rows = arrays.put(values);
        gpu.add_bias({rows, arrays.put(bias), width}, 3);
        EXPECT_EQ(arrays.get(rows), expected) << "width " << width;
    }
}

}  // namespace
}  // namespace inspan::cuda::test
