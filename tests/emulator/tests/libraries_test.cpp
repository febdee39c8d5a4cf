// cuBLAS and NCCL compute what they should, in the order of their streams.
#include "libraries.h"

#include <dlfcn.h>

#include <thread>

#include "fixture.h"

namespace inspan::emulator {
namespace {

using Cublas = Emulator;
using Nccl = Emulator;
using Libraries = Emulator;

TEST_F(Libraries, AllThreeNamesAreOneLibrary) {
    for (const std::string name : {"libcuda.so.1", "libcublas.so.12", "libnccl.so.2"}) {
        void* const library = dlopen((EMULATOR_FOLDER "/" + name).c_str(), RTLD_NOW);
        ASSERT_NE(library, nullptr);
        EXPECT_EQ(dlsym(library, "cuInit"), reinterpret_cast<void*>(&cuInit));
    }
}

int multiply(void* blas, int m, int n, int k, const void* a, const void* b, int stride, void* c,
             int c_stride) {
    const float alpha = 2, beta = 0;
    return cublasGemmEx(blas, cublas_transposed, cublas_as_it_is, m, n, k, &alpha, a, CUDA_R_16F, stride, b,
                        CUDA_R_16F, stride, &beta, c, CUDA_R_32F, c_stride, cublas_compute_32f,
                        cublas_default_algorithm);
}

TEST_F(Cublas, MultipliesAnyShapeInStreamOrder) {
    const Gpu gpu;
    void* blas = nullptr;
    CHECK(cublasCreate_v2(&blas));
    CHECK(cublasSetStream_v2(blas, gpu.stream));
    CHECK(cublasSetWorkspace_v2(blas, gpu.allocate(256), 1024));
    for (const auto& [m, n, k] : {std::array{1, 1, 1}, {33, 7, 19}, {64, 12, 128}, {5, 50, 70}}) {
        const int stride = k + 3, c_stride = m + 1;
        std::vector<_Float16> a(m * stride), b(n * stride);
        for (size_t i = 0; i < a.size(); ++i) a[i] = static_cast<_Float16>(i * 7 % 23 + 1);
        for (size_t i = 0; i < b.size(); ++i) b[i] = static_cast<_Float16>(i * 5 % 17 + 1);
        std::vector<float> expected(n * c_stride);
        for (int i = 0; i < m * n * k; ++i) {
            const int row = i / k % m, column = i / k / m;
            expected[column * c_stride + row] += 2 * static_cast<float>(a[row * stride + i % k]) *
                                                 static_cast<float>(b[column * stride + i % k]);
        }
        const _Float16 *const left = gpu.upload(a), *const right = gpu.upload(b);
        auto* const c = gpu.allocate<float>(expected.size());
        CHECK(cuMemsetD8Async(address_of(c), 0, 4 * expected.size(), gpu.stream));
        CHECK(multiply(blas, m, n, k, left, right, stride, c, c_stride));
        EXPECT_EQ(gpu.download(c, expected.size()), expected);
        EXPECT_EQ(multiply(blas, m, n + 1, k, left, right, stride, c, c_stride), cublas_invalid_value);
        EXPECT_EQ(multiply(blas, m, n, k, left, right, k - 1, c, c_stride), cublas_invalid_value);
    }
    CHECK(cublasDestroy_v2(blas));
}

TEST_F(Cublas, CanBeAbsent) {
    set("FAULT", "no cublas");
    const Gpu gpu;
    void* blas = nullptr;
    EXPECT_EQ(cublasCreate_v2(&blas), cublas_not_initialised);
}

void on_ranks(const std::vector<int>& devices, const std::function<void(int, const Gpu&, void*)>& work) {
    NcclId id{};
    CHECK(ncclGetUniqueId(&id));
    const int ranks = static_cast<int>(devices.size());
    std::vector<std::jthread> threads(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
        threads[rank] = std::jthread([&, rank] {
            const Gpu gpu(devices[rank]);
            void* communicator = nullptr;
            const int status = ncclCommInitRank(&communicator, ranks, id, rank);
            EXPECT_EQ(status, devices[0] == devices[1] ? nccl_invalid_usage : 0);
            work(rank, gpu, communicator);
        });
    }
}

// Each rank's terms are its number plus one, and reach the device only in stream order.
std::vector<float> sum_twice(int rank, const Gpu& gpu, void* communicator, size_t count) {
    const float* const source = gpu.upload(std::vector<float>(count, static_cast<float>(rank + 1)));
    auto *const terms = gpu.allocate<float>(count), *const sums = gpu.allocate<float>(count);
    CHECK(gpu.copy(terms, source, 4 * count));
    CHECK(ncclAllReduce(terms, terms, count, nccl_float32, nccl_sum, communicator, gpu.stream));
    CHECK(ncclAllReduce(terms, sums, count, nccl_float32, nccl_sum, communicator, gpu.stream));
    return gpu.download(sums, count);
}

TEST_F(Nccl, SumsInStreamOrder) {
    set("GPUS", "3");
    on_ranks({0, 1, 2}, [](int rank, const Gpu& gpu, void* communicator) {
        for (const size_t count : {1, 200001})
            EXPECT_EQ(sum_twice(rank, gpu, communicator, count), std::vector<float>(count, 18));
        // 1 + 1 + 1 in bfloat16
        uint16_t* const halves = gpu.upload(std::vector<uint16_t>(5, 0x3F80));
        CHECK(ncclAllReduce(halves, halves, 5, nccl_bfloat16, nccl_sum, communicator, gpu.stream));
        EXPECT_THAT(gpu.download(halves, 5), Each(0x4040));
        CHECK(ncclCommDestroy(communicator));
    });
}

TEST_F(Nccl, RefusesTwoRanksOnOneDeviceAndSumsOfDifferentSizes) {
    on_ranks({1, 1}, [](int, const Gpu&, void*) {
        EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr("Duplicate GPU"));
    });
    on_ranks({0, 1}, [](int rank, const Gpu& gpu, void* communicator) {
        int* const values = gpu.allocate(2);
        CHECK(ncclAllReduce(values, values, 1 + rank, nccl_float32, nccl_sum, communicator, gpu.stream));
        EXPECT_EQ(gpu.wait(), CUDA_ERROR_LAUNCH_FAILED);
    });
}

TEST_F(Nccl, HasFaults) {
    setenv("NCCL_STAND_IN", "one large sum is wrong", 1);
    on_ranks({0, 1}, [](int rank, const Gpu& gpu, void* communicator) {
        EXPECT_EQ(sum_twice(rank, gpu, communicator, 10).back(), 6);
        EXPECT_EQ(sum_twice(rank, gpu, communicator, 100001).back(), rank == 0 ? 7 : 8);
    });
    for (const std::string fault : {"wrong sums", "one rank errs"}) {
        setenv("NCCL_STAND_IN", fault.c_str(), 1);
        on_ranks({0, 1}, [&](int rank, const Gpu& gpu, void* communicator) {
            EXPECT_NE(sum_twice(rank, gpu, communicator, 10).back(), 6);
            int status = 0;
            CHECK(ncclCommGetAsyncError(communicator, &status));
            EXPECT_EQ(status, fault == "one rank errs" && rank == 1 ? nccl_system_error : 0);
        });
    }
}

TEST_F(Nccl, AHungSumHoldsUpItsStreamButNotTheContextsRelease) {
    setenv("NCCL_STAND_IN", "kernel hangs", 1);
    on_ranks({0, 1}, [](int, const Gpu& gpu, void* communicator) {
        int* const values = gpu.upload(std::vector{0});
        int* const pinned = gpu.pin(1);
        CHECK(ncclAllReduce(values, values, 1, nccl_float32, nccl_sum, communicator, gpu.stream));
        CHECK(gpu.copy(pinned, values, 4));
        std::this_thread::sleep_for(std::chrono::milliseconds(500));
        EXPECT_EQ(*pinned, -1);
    });
}

TEST_F(Nccl, ABlockedStartHoldsUpOnlyItsThread) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    setenv("NCCL_STAND_IN", "start blocks", 1);
    const auto start = [] {
        const Gpu gpu;
        std::thread([&] {
            NcclId id{};
            void* communicator = nullptr;
            gpu.use();
            ncclGetUniqueId(&id);
            ncclCommInitRank(&communicator, 1, id, 0);
            _exit(1);
        }).detach();
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        std::exit(gpu.download(gpu.upload(std::vector{3}), 1)[0]);
    };
    EXPECT_EXIT(start(), testing::ExitedWithCode(3), "");
}

TEST_F(Nccl, RanksMayBeProcesses) {
    // The second rank is this test again, in a process that is told the id.
    const char* const inherited = std::getenv("EMULATOR_TEST_NCCL_ID");
    NcclId id{};
    FILE* other = nullptr;
    if (inherited != nullptr) {
        std::string(inherited).copy(id.text, sizeof id.text);
    } else {
        CHECK(ncclGetUniqueId(&id));
        other = start_command(std::string("EMULATOR_TEST_NCCL_ID=") + id.text +
                              " \"$folder/emulator-tests\" --gtest_filter=Nccl.RanksMayBeProcesses");
    }
    const Gpu gpu;
    const int rank = inherited == nullptr ? 0 : 1;
    void* communicator = nullptr;
    CHECK(ncclCommInitRank(&communicator, 2, id, rank));
    EXPECT_EQ(sum_twice(rank, gpu, communicator, 200001), std::vector<float>(200001, 6));
    if (other != nullptr) {
        EXPECT_EQ(finish_command(other).first, 0);
    }
    EXPECT_NE(access((std::string("/dev/shm") + id.text).c_str(), F_OK), 0);
}

}  // namespace
}  // namespace inspan::emulator
