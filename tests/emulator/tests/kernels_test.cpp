// Kernels give a GPU's results, and those that a GPU might get wrong do fail.
#include <bit>
#include <numeric>
#include <set>

#include "fixture.h"

namespace inspan::emulator {
namespace {

using Kernels = Emulator;

std::vector<int> counting_from(int first, int count) {
    std::vector<int> values(count);
    std::iota(values.begin(), values.end(), first);
    return values;
}

TEST_F(Kernels, EveryThreadRunsOnceInAnOrderThatTheSeedFixes) {
    const int threads = 4 * 3 * 2 * 64;
    std::set<std::vector<int>> orders;
    for (const char* seed : {"0", "1", "2", "0"}) {
        set("SEED", seed);
        const Gpu gpu;
        int* const turns = gpu.upload(std::vector<int>(1 + threads));
        Trial trial{turns};
        void* parameters = &trial;
        CHECK(cuLaunchKernel(gpu.function("take_turns"), 4, 3, 2, 64, 1, 1, 0, gpu.stream, &parameters,
                             nullptr));
        std::vector<int> order = gpu.download(turns + 1, threads);
        orders.insert(order);
        std::ranges::sort(order);
        EXPECT_EQ(order, counting_from(0, threads));
    }
    EXPECT_EQ(orders.size(), 3);
}

TEST_F(Kernels, ShufflesAndBarriersWorkWhenThreadsHaveReturned) {
    const Gpu gpu;
    int* const sums = gpu.allocate(9);
    for (const int active : {32, 96, 1024}) {
        CHECK(gpu.launch("sum_indices", {9, 1024, 128}, {.output = sums, .number = active}));
        EXPECT_THAT(gpu.download(sums, 9), Each(active * (active - 1) / 2));
    }
    // Lane 0 reads five lanes that have returned, and gets -1 from each.
    CHECK(gpu.launch("sum_indices", {9, 64, 128}, {.output = sums, .number = 1}));
    EXPECT_THAT(gpu.download(sums, 9), Each(-5));
}

TEST_F(Kernels, AMissingBarrierGivesWrongResultsWithEverySeed) {
    for (int seed = 0; seed < 6; ++seed) {
        // Nothing follows the fourth barrier that needs it.
        for (int missing = 1; missing <= 4; ++missing) {
            set("SEED", std::to_string(seed));
            set("FAULT", "no barrier:reverse_twice:" + std::to_string(missing));
            const Gpu gpu;
            int* const values = gpu.allocate(256);
            CHECK(gpu.launch("reverse_twice", {1, 256, 1024}, {values}));
            EXPECT_EQ(gpu.download(values, 256) == counting_from(2000, 256), missing == 4) << missing;
        }
    }
}

TEST_F(Kernels, LanesSeeEachOthersWritesOnlyAfterAWarpBarrier) {
    const Gpu gpu;
    int* const values = gpu.allocate(32);
    CHECK(gpu.launch("rotate_lanes", {1, 32, 128}, {.output = values, .number = 1}));
    EXPECT_EQ(gpu.download(values, 31), counting_from(1, 31));
    CHECK(gpu.launch("rotate_lanes", {1, 32, 128}, {.output = values, .number = 0}));
    EXPECT_THAT(gpu.download(values, 32), testing::Contains(-1));
    EXPECT_THAT(gpu.failure("diverge", {}, {}, CUDA_ERROR_LAUNCH_FAILED),
                HasSubstr("others in __syncthreads"));
}

std::vector<uint32_t> arithmetic_results() {
    const Gpu gpu;
    auto* const results = gpu.allocate<uint32_t>(5);
    // Each float lies midway between two halves.
    const std::vector<uint32_t> words{0x80FF027F,
                                      0x8003FE7F,
                                      0xABCDF025,
                                      std::bit_cast<uint32_t>(2049.0F),
                                      std::bit_cast<uint32_t>(2051.0F),
                                      0x12348001};
    CHECK(gpu.launch("arithmetic", {}, {results, gpu.upload(words)}));
    return gpu.download(results, 5);
}

TEST_F(Kernels, ArithmeticIsThatOfAGpu) {
    const uint32_t product = 127 * 127 + 2 * -2 + -1 * 3 + 128 * 128;
    EXPECT_THAT(arithmetic_results(),
                testing::ElementsAre(product + 7, 0x807FFFFE, 0x68026800, std::bit_cast<uint32_t>(-0x1p-24F),
                                     std::bit_cast<uint32_t>(-1.0F)));
    set("FAULT", "wrong arithmetic");
    EXPECT_EQ(arithmetic_results()[0], product + product / 8 + 7);
}

TEST_F(Kernels, AProductOfBytesIsExact) {
    const Gpu gpu;
    const int rows = 64, columns = 1040;
    std::vector<int8_t> weights(rows * columns), values(columns);
    std::vector<int> expected(rows);
    for (int i = 0; i < rows * columns; ++i) {
        weights[i] = static_cast<int8_t>(i * 37 % 251);
        values[i % columns] = static_cast<int8_t>(i % columns * 11);
        expected[i / columns] += weights[i] * values[i % columns];
    }
    int* const sums = gpu.allocate(rows);
    CHECK(gpu.launch("multiply_rows", {rows / 4, 128},
                     {sums, gpu.upload(weights), gpu.upload(values), columns / 16}));
    EXPECT_EQ(gpu.download(sums, rows), expected);
}

TEST_F(Kernels, SettingsCanChangeWhileAContextExists) {
    const Gpu gpu;
    int* const values = gpu.allocate(256);
    set("FAULT", "no barrier:reverse_twice:1");
    for (const bool is_right : {true, false}) {
        CHECK(gpu.launch("reverse_twice", {1, 256, 1024}, {values}));
        EXPECT_EQ(gpu.download(values, 256) == counting_from(2000, 256), is_right);
        CHECK(inspan_emulator_read_settings());
    }
}

bool tiles_multiply_exactly() {
    const Gpu gpu;
    const int stride = 24;
    std::vector<_Float16> left(16 * stride), right(16 * stride);
    for (int i = 0; i < 16 * stride; ++i) {
        left[i] = static_cast<_Float16>(i * 7 % 23 - 11);
        right[i] = static_cast<_Float16>(i * 5 % 389 - 190);
    }
    std::vector<float> factors(256), expected(256);
    for (int i = 0; i < 256; ++i) {
        factors[i] = static_cast<float>(i % 7);
        for (int inner = 0; inner < 16; ++inner) {
            const float plain = right[inner * stride + i % 16], transposed = right[i % 16 * stride + inner];
            expected[i] +=
                static_cast<float>(left[i / 16 * stride + inner]) * (factors[i] * plain + transposed);
        }
    }
    float* const sums = gpu.upload(factors);
    CHECK(gpu.launch("multiply_tiles", {}, {sums, gpu.upload(left), gpu.upload(right), stride}));
    return gpu.download(sums, 256) == expected;
}

TEST_F(Kernels, TilesMultiply) {
    EXPECT_TRUE(tiles_multiply_exactly());
    set("FAULT", "wrong arithmetic");
    EXPECT_FALSE(tiles_multiply_exactly());
}

TEST_F(Kernels, TilesKeepTheirRules) {
    const auto multiply = [](int offset, int stride) {
        const Gpu gpu;
        auto* const halves = gpu.allocate<uint16_t>(1024);
        return gpu.failure("multiply_tiles", {}, {gpu.allocate(256), halves + offset, halves, stride},
                           CUDA_ERROR_MISALIGNED_ADDRESS);
    };
    EXPECT_THAT(multiply(8, 16), HasSubstr("multiple of 32 bytes"));
    EXPECT_THAT(multiply(0, 20), HasSubstr("stride"));
    EXPECT_THAT(Gpu().failure("tile_in_one_lane", {}, {}, CUDA_ERROR_LAUNCH_FAILED), HasSubstr("same calls"));
}

TEST_F(Kernels, AMisalignedAccessFails) {
    const auto access = [](const char* kernel, int output_offset, int input_offset) {
        const Gpu gpu;
        return gpu.failure(kernel, {}, {gpu.allocate(64) + output_offset, gpu.allocate(64) + input_offset},
                           CUDA_ERROR_MISALIGNED_ADDRESS);
    };
    for (const std::string& message :
         {access("load_quad", 0, 2), access("store_quad", 1, 0), access("load_strided", 0, 2)}) {
        EXPECT_THAT(message, testing::ContainsRegex("kernels.cu:[0-9]+: 0x.* is not aligned to 16 bytes"));
    }
}

TEST_F(Kernels, SharedMemoryIsPoisonedAndBounded) {
    const auto touch = [](unsigned bytes, int index) {
        const Gpu gpu;
        int* const seen = gpu.allocate(32);
        for (int round = 0; round < 2; ++round) {
            CHECK(gpu.launch("touch_shared", {1, 32, bytes}, {.output = seen, .number = 3}));
            EXPECT_THAT(gpu.download(seen, 32), Each(-1));
        }
        return gpu.failure("touch_shared", {1, 32, bytes}, {.output = seen, .number = index},
                           CUDA_ERROR_ILLEGAL_ADDRESS);
    };
    EXPECT_THAT(touch(128, 32), HasSubstr("byte 128 of only 128 of shared memory"));
    EXPECT_THAT(touch(100, 25), HasSubstr("wrote past its 100 bytes"));
}

TEST_F(Kernels, LaunchesHaveARealGpusLimits) {
    for (const auto& [architecture, kibibytes] :
         {std::pair{"75", 64}, {"80", 163}, {"86", 99}, {"90", 227}}) {
        set("ARCH", architecture);
        const Gpu gpu;
        const Trial trial{.output = gpu.allocate(512), .number = kibibytes * 256 - 1};
        const auto limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        for (const Shape shape : {Shape{0, 32}, {1U << 31, 32}, {1, 0}, {1, 48}, {1, 288}, {1, 32, 49153}})
            EXPECT_EQ(gpu.launch("fill", shape, trial), CUDA_ERROR_INVALID_VALUE);
        EXPECT_EQ(cuFuncSetAttribute(gpu.function("fill"), limit, kibibytes * 1024 + 1),
                  CUDA_ERROR_INVALID_VALUE);
        CHECK(cuFuncSetAttribute(gpu.function("touch_shared"), limit, kibibytes * 1024));
        CHECK(gpu.launch("touch_shared", {1, 32, kibibytes * 1024U}, trial));
        CHECK(gpu.wait());
    }
}

TEST_F(Kernels, ModulesHoldOnlyWhatWasCompiledForTheEmulator) {
    const Gpu gpu;
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    EXPECT_EQ(cuModuleLoadData(&module, "a fatbin"), CUDA_ERROR_NO_BINARY_FOR_GPU);
    EXPECT_EQ(cuModuleLoad(&module, EMULATOR_FOLDER "/absent.so"), CUDA_ERROR_FILE_NOT_FOUND);
    EXPECT_EQ(cuModuleGetFunction(&function, gpu.module, "absent"), CUDA_ERROR_NOT_FOUND);
    function = gpu.function("fill");
    CHECK(cuModuleUnload(gpu.module));
    EXPECT_EQ(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 0),
              CUDA_ERROR_INVALID_HANDLE);
}

}  // namespace
}  // namespace inspan::emulator
