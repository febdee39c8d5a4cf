// Devices, contexts, and who can reach which memory.
#include <sys/resource.h>

#include <thread>

#include "fixture.h"

namespace inspan::emulator {
namespace {

using Devices = Emulator;
using Memory = Emulator;

std::string bus_id(int ordinal) {
    std::array<char, 16> id{};
    CHECK(cuDeviceGetPCIBusId(id.data(), id.size(), ordinal));
    return id.data();
}

TEST_F(Devices, TheVariablesDescribeThem) {
    set("GPUS", "4");
    set("ARCH", "120");
    CHECK(cuInit(0));
    const std::string last = bus_id(3);
    EXPECT_NE(bus_id(0), last);
    setenv("CUDA_VISIBLE_DEVICES", "3,1,9,2", 1);
    CHECK(cuInit(0));
    int value = 0;
    CHECK(cuDeviceGetCount(&value));
    EXPECT_EQ(value, 2);
    EXPECT_EQ(bus_id(0), last);
    EXPECT_EQ(cuDeviceGet(&value, 2), CUDA_ERROR_INVALID_DEVICE);
    CHECK(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 1));
    EXPECT_EQ(value, 12);
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    EXPECT_EQ(cuInit(0), CUDA_ERROR_NO_DEVICE);
    set("FAULT", "no barriers");
    EXPECT_EQ(cuInit(0), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Devices, CallsNeedTheRightContext) {
    const Gpu first(0), second(1);
    CUdeviceptr address = 0;
    std::thread([&] { EXPECT_EQ(cuMemAlloc(&address, 4), CUDA_ERROR_INVALID_CONTEXT); }).join();
    CUevent event = nullptr;
    CHECK(cuEventCreate(&event, 0));
    Trial trial{};
    void* parameters = &trial;
    CUfunction foreign = second.function("fill");
    first.use();
    EXPECT_EQ(cuLaunchKernel(foreign, 1, 1, 1, 32, 1, 1, 0, first.stream, &parameters, nullptr),
              CUDA_ERROR_INVALID_HANDLE);
    EXPECT_EQ(cuEventRecord(event, first.stream), CUDA_ERROR_INVALID_HANDLE);
    EXPECT_EQ(cuStreamSynchronize(second.stream), CUDA_ERROR_INVALID_HANDLE);
    EXPECT_EQ(cuStreamSynchronize(nullptr), CUDA_ERROR_INVALID_HANDLE);
    CHECK(cuStreamDestroy(first.stream));
    EXPECT_EQ(first.wait(), CUDA_ERROR_INVALID_HANDLE);
}

TEST_F(Devices, ThreadsMayRetainAndReleaseOneAtOnce) {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
        thread = std::jthread([] {
            for (int round = 0; round < 50; ++round) {
                const Gpu gpu;
                EXPECT_EQ(gpu.download(gpu.upload(std::vector{round}), 1)[0], round);
            }
        });
    }
}

TEST_F(Memory, TheHostCannotReadADevices) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    const auto read = [] {
        const rlimit no_core{};
        setrlimit(RLIMIT_CORE, &no_core);
        const Gpu gpu;
        return *static_cast<volatile int*>(gpu.allocate(1));
    };
    EXPECT_DEATH(read(), "the host: touched memory of device 0");
}

TEST_F(Memory, ItIsPoisonedAndLimited) {
    const size_t size = size_t{6} << 30;
    set("MEMORY", std::to_string(size + 1000));
    const Gpu gpu;
    int* const large = gpu.allocate(size / 4);
    EXPECT_THAT(gpu.download(large + size / 4 - 3000, 3000), Each(-1));
    EXPECT_THAT(gpu.download(gpu.allocate(100), 100), Each(-1));
    EXPECT_EQ(gpu.pin(100)[99], -1);
    size_t available = 0, total = 0;
    CHECK(cuMemGetInfo(&available, &total));
    EXPECT_EQ(available, 600);
    CUdeviceptr address = 0;
    EXPECT_EQ(cuMemAlloc(&address, 601), CUDA_ERROR_OUT_OF_MEMORY);
    CHECK(cuMemFree(address_of(large)));
    CHECK(cuMemAlloc(&address, 601));
    EXPECT_EQ(address % 256, 0);
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    EXPECT_LT(usage.ru_maxrss, 1 << 20) << "KiB";
}

TEST_F(Memory, AddressesAreUsedAgainOnceAllHaveBeen) {
    const Gpu gpu;
    int* const kept = gpu.upload(std::vector{1, 2, 3});
    for (int round = 0; round < 40; ++round)
        CHECK(cuMemFree(address_of(gpu.allocate<char>(size_t{7} << 30))));
    EXPECT_THAT(gpu.download(kept, 3), testing::ElementsAre(1, 2, 3));
}

TEST_F(Memory, CopiesStayInsideDeviceAndPinnedMemory) {
    const Gpu gpu;
    int* const values = gpu.allocate(8);
    int* const pinned = gpu.pin(16);
    std::array<int, 8> pageable{};
    EXPECT_EQ(gpu.copy(values + 1, pinned, 32), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(gpu.copy(pinned, values, 33), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(gpu.copy(values, values + 1, 8), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(gpu.copy(values, pageable.data(), 4), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuMemsetD8Async(address_of(values), 0, 33, gpu.stream), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(gpu.launch("fill", {}, {pinned}), CUDA_ERROR_INVALID_VALUE);
    CHECK(cuMemsetD8Async(address_of(values + 7), 1, 4, gpu.stream));
    EXPECT_THAT(gpu.download(values + 6, 2), testing::ElementsAre(-1, 0x01010101));
    CHECK(cuMemFreeHost(pinned));
    EXPECT_EQ(gpu.copy(values, pinned, 4), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Memory, AnOverrunNamesItsKernelAndFailsTheContextForGood) {
    const Gpu gpu, other(1);
    EXPECT_THAT(gpu.failure("fill", {3, 32}, {gpu.allocate(64)}, CUDA_ERROR_ILLEGAL_ADDRESS),
                testing::ContainsRegex("kernel fill, block .2, 0, 0., thread .* an allocation of only 256"));
    CUdeviceptr address = 0;
    EXPECT_EQ(cuMemAlloc(&address, 4), CUDA_ERROR_ILLEGAL_ADDRESS);
    // This one ends before the guard page.
    int* const values = other.allocate(31);
    CHECK(other.launch("fill", {}, {values}));
    EXPECT_EQ(cuMemFree(address_of(values)), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(Memory, AGraphCannotUseWhatWasFreed) {
    const auto replay = [](bool copies) {
        const Gpu gpu;
        int* const values = gpu.allocate(32);
        int* const pinned = gpu.pin(32);
        CUgraphExec graph = gpu.capture(
            [&] { CHECK(copies ? gpu.copy(pinned, values, 4) : gpu.launch("fill", {}, {values})); });
        CHECK(cuMemFree(address_of(values)));
        testing::internal::CaptureStderr();
        CHECK(cuGraphLaunch(graph, gpu.stream));
        EXPECT_NE(gpu.wait(), CUDA_SUCCESS);
        return testing::internal::GetCapturedStderr();
    };
    EXPECT_THAT(replay(false), HasSubstr("has been freed"));
    EXPECT_THAT(replay(true), HasSubstr("has been freed"));
}

TEST_F(Memory, WithoutPeerAccessOnlyCopiesCross) {
    const Gpu first(0), second(1);
    int* const values = second.allocate(32);
    CHECK(first.copy(values, first.upload(std::vector{5}), 4));
    CHECK(first.wait());
    EXPECT_EQ(second.download(values, 1)[0], 5);
    first.use();
    EXPECT_EQ(cuCtxEnablePeerAccess(second.context, 0), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    EXPECT_THAT(first.failure("fill", {}, {values}, CUDA_ERROR_ILLEGAL_ADDRESS),
                HasSubstr("memory of device 1"));
}

TEST_F(Memory, PeersWriteEachOthersUnlessTheWritesVanish) {
    const auto written = [] {
        const Gpu first(0), second(1);
        int* const values = second.upload(std::vector<int>(33));
        int can_access = 0;
        CHECK(cuDeviceCanAccessPeer(&can_access, 0, 1));
        EXPECT_EQ(can_access, 1);
        first.use();
        CHECK(cuCtxEnablePeerAccess(second.context, 0));
        EXPECT_EQ(cuCtxEnablePeerAccess(second.context, 0), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
        CHECK(first.launch("fill", {}, {.output = values, .number = 7}));
        CHECK(first.copy(values + 32, first.upload(std::vector{7}), 4));
        CHECK(first.wait());
        return second.download(values, 33);
    };
    set("PEERS", "1");
    EXPECT_THAT(written(), Each(7));
    set("FAULT", "peer writes vanish");
    EXPECT_THAT(written(), Each(0));
}

}  // namespace
}  // namespace inspan::emulator
