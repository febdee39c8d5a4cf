// Runs one block of a kernel. A warp runs for as long as it can before another starts, and so does a lane,
// which is the order that a missing barrier survives least.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "random.h"
#include "sectors.h"
#include "status.h"
#include "thread.h"

namespace inspan::emulator {

struct Launch {
    std::string name;
    const Kernel* kernel;
    Index grid;
    unsigned threads;
    unsigned shared_bytes;
    std::vector<uint64_t> parameters;  // with addresses that the kernel can use
    uint32_t missing_barrier;          // a fault; 0 for none
};

// Must stay on the host thread that first runs it. It can be started again once it has finished.
struct Block : BlockView {
    Block();
    Block(const Block&) = delete;
    Block& operator=(const Block&) = delete;
    ~Block();

    void start(const Launch& of, Index at, uint64_t seed);
    // Returns true at the end, and false when every thread that could go on is waiting for a flag. Throws if
    // the kernel fails.
    bool run();

    const Launch* launch = nullptr;
    Random random;
    std::vector<Warp> warps;  // the launch uses the first `warp_count`
    unsigned warp_count = 0;
    std::array<uint8_t, 32> order{};
    unsigned turn = 0;  // in `order`
    bool is_finished = false;
    bool wrote_flag = false;
    std::byte* shared_end = nullptr;  // guard pages follow
    SectorLog sectors;
};

// For the running thread. Its block's run() throws the error, with the kernel, block and thread named.
[[noreturn]] void fail_kernel(const Error& error);

}  // namespace inspan::emulator
