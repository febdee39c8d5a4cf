// NCCL's all-reduce for one rank. NCCL is loaded at run time, so inspan builds and runs without it.
#pragma once

#include <array>

#include "base/wire.h"

namespace inspan {

// The communicator blocks, and the worker's watchdog is its deadline: one that does not would start a thread
// for every sum. One that has failed may block even in ncclCommAbort, so it ends only with the process.
class Nccl {
public:
    using Id = std::array<char, 128>;

    static bool is_installed();
    // One rank makes this, and all start with it.
    static Id make_id();

    // On the calling thread's CUDA device.
    Nccl(const Id& id, int member, int members);

    // Puts a sum in place, of floats or bf16, on the CUDA stream.
    void sum(void* values, int64_t count, Wire wire, void* stream) const;
    // Frees its memory. For one that has worked, and is idle on all members.
    void close();
    // Throws if the network or another rank has failed.
    void check_health() const;

private:
    void* communicator_ = nullptr;
};

}  // namespace inspan
