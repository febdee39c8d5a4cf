// Runs the kernels' tests on the first GPU, and reports how near each comparison came to its limit.
#include <gtest/gtest.h>

#include <cstdlib>

#include "comparisons.h"

int main(int count, char** arguments) {
    using namespace inspan::cuda;
    // Ranks that share a card wait for each other, so no two of their streams may share a hardware queue.
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    testing::InitGoogleTest(&count, arguments);
    if (GTEST_FLAG_GET(list_tests)) return RUN_ALL_TESTS();
    try {
        const std::vector<GpuInfo> gpus = list_gpus();
        if (gpus.empty()) throw inspan::failure("there is no CUDA device; ./dev emulate gives some");
        if (!has_kernels()) throw inspan::failure("this build has no kernels; set INSPAN_CUDA_KERNELS");
        fmt::print("{} × {}, sm_{}\n", gpus.size(), gpus[0].model, gpus[0].capability);
        const int result = RUN_ALL_TESTS();
        test::close_gpus();
        test::print_worst_errors();
        return result;
    } catch (const std::exception& error) {
        fmt::print(stderr, "inspan-cuda-tests: {}\n", error.what());
        return 1;
    }
}
