// Streams are asynchronous, wait for each other only when told to, and keep the rules of capture.
#include <ctime>
#include <thread>

#include "fixture.h"

namespace inspan::emulator {
namespace {

using Streams = Emulator;

constexpr unsigned meeting_blocks = 64;

int* make_mailboxes(const Gpu& gpu) {
    int* const mailboxes = gpu.pin(2 * meeting_blocks, CU_MEMHOSTALLOC_PORTABLE);
    std::fill_n(mailboxes, 2 * meeting_blocks, 0);
    return mailboxes;
}

TEST_F(Streams, WorkIsPutOffButRunsInTheEnd) {
    const Gpu gpu;
    int* const source = gpu.upload(std::vector{5});
    int* const pinned = gpu.pin(1);
    CHECK(gpu.copy(pinned, source, 4));
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    const std::atomic_ref seen(*pinned);
    EXPECT_EQ(seen, -1);
    for (int round = 0; round < 1000 && seen != 5; ++round)
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    EXPECT_EQ(seen, 5);
}

int value_that_consumer_sees(int consumers_device) {
    const Gpu producer(0), consumer(consumers_device);
    int* const values = producer.allocate(32);
    CHECK(producer.launch("fill", {}, {.output = values, .number = 7}));
    consumer.wait_for(producer);
    return consumer.download(values, 1)[0];
}

TEST_F(Streams, AMissingEventGivesWrongData) {
    for (const int device : {0, 1}) {
        for (int seed = 0; seed < 6; ++seed) {
            set("SEED", std::to_string(seed));
            set("FAULT", "");
            EXPECT_EQ(value_that_consumer_sees(device), 7);
            set("FAULT", "no waits on events");
            if (seed % 3 != 2) {
                EXPECT_EQ(value_that_consumer_sees(device), -1) << seed;
            }
        }
    }
}

TEST_F(Streams, ABufferThatIsOverwrittenTooEarlyShows) {
    set("SEED", "1");
    for (const bool waits : {true, false}) {
        const Gpu reader, writer;
        int* const values = reader.upload(std::vector<int>(32, 1));
        int* const pinned = reader.pin(1);
        CHECK(reader.copy(pinned, values, 4));
        if (waits) writer.wait_for(reader);
        CHECK(writer.launch("fill", {}, {.output = values, .number = 2}));
        CHECK(reader.wait());
        EXPECT_EQ(*pinned, waits ? 1 : 2);
    }
}

TEST_F(Streams, BlocksOfTwoRanksWaitForEachOther) {
    for (const int device : {0, 1}) {
        for (int seed = 0; seed < 3; ++seed) {
            set("SEED", std::to_string(seed));
            const Gpu first(0), second(device);
            int *const firsts = make_mailboxes(first), *const seconds = make_mailboxes(second);
            int *const first_got = first.allocate(meeting_blocks), *const second_got =
                                                                       second.allocate(meeting_blocks);
            CHECK(first.launch("meet", {meeting_blocks, 512}, {first_got, firsts, seconds, 11}));
            CHECK(second.launch("meet", {meeting_blocks, 512}, {second_got, seconds, firsts, 22}));
            EXPECT_THAT(first.download(first_got, meeting_blocks), Each(22));
            EXPECT_THAT(second.download(second_got, meeting_blocks), Each(11));
        }
    }
}

TEST_F(Streams, AFrozenDeviceLeavesItsPeerToItsDeadlineWithoutBurningACore) {
    set("FAULT", "freeze:1:2");
    const Gpu first(0), second(1);
    int *const firsts = make_mailboxes(first), *const seconds = make_mailboxes(second);
    int *const first_got = first.allocate(1), *const second_got = second.allocate(1);
    CUgraphExec graph =
        second.capture([&] { CHECK(second.launch("meet", {1, 512}, {second_got, seconds, firsts, 22})); });
    const std::clock_t start = std::clock();
    for (const int expected : {22, 0}) {
        firsts[0] = seconds[0] = seconds[1] = 0;
        second.use();
        CHECK(cuGraphLaunch(graph, second.stream));
        CHECK(first.launch("meet", {1, 512}, {first_got, firsts, seconds, 11}));
        EXPECT_EQ(first.download(first_got, 1)[0], expected);
        if (expected != 0) {
            CHECK(second.wait());
        }
    }
    EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 2);
}

TEST_F(Streams, AProcessEndsWhileItsKernelsSpin) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    const auto leave = [] {
        const Gpu gpu;
        CHECK(gpu.launch("meet", {1, 512}, {gpu.allocate(1), make_mailboxes(gpu), make_mailboxes(gpu), 1}));
        std::thread([&] { gpu.wait(); }).detach();
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
        std::exit(3);
    };
    EXPECT_EXIT(leave(), testing::ExitedWithCode(3), "");
}

TEST_F(Streams, AGraphKeepsItsParametersAndReadsMemoryAfresh) {
    const Gpu gpu;
    int* const values = gpu.upload(std::vector<int>(33));
    int* const pinned = gpu.pin(1);
    CUgraphExec graph = gpu.capture([&] {
        CHECK(gpu.launch("fill", {}, {.output = values, .number = 7}));
        CHECK(gpu.copy(values + 32, pinned, 4));
    });
    EXPECT_THAT(gpu.download(values, 33), Each(0));
    for (const int value : {1, 2}) {
        CHECK(cuMemsetD8Async(address_of(values), 0, 128, gpu.stream));
        *pinned = value;
        CHECK(cuGraphLaunch(graph, gpu.stream));
        EXPECT_THAT(gpu.download(values + 31, 2), testing::ElementsAre(7, value));
    }
    CHECK(cuGraphExecDestroy(graph));
    EXPECT_EQ(cuGraphLaunch(graph, gpu.stream), CUDA_ERROR_INVALID_HANDLE);
}

TEST_F(Streams, WhatCaptureForbidsSpoilsIt) {
    const Gpu gpu, other;
    int* const values = gpu.allocate(32);
    CUdeviceptr address = 0;
    void* pinned = nullptr;
    CUgraph graph = nullptr;
    const std::vector<std::function<CUresult()>> forbidden{
        [&] { return gpu.wait(); }, [&] { return other.wait(); }, [&] { return cuMemAlloc(&address, 4); },
        [&] { return cuMemFree(address_of(values)); }, [&] { return cuMemHostAlloc(&pinned, 4, 0); }};
    for (const auto& call : forbidden) {
        CHECK(cuStreamBeginCapture(gpu.stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
        EXPECT_EQ(call(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        EXPECT_EQ(gpu.launch("fill", {}, {values}), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        EXPECT_EQ(cuStreamEndCapture(gpu.stream, &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    }
    gpu.capture([&] {
        std::thread([&] {
            EXPECT_EQ(other.download(other.allocate(1), 1)[0], -1) << "another thread is free to";
            EXPECT_EQ(cuStreamEndCapture(gpu.stream, &graph), CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
        }).join();
    });
}

}  // namespace
}  // namespace inspan::emulator
