// One operation on a stream.
#pragma once

#include <functional>
#include <string>

#include "random.h"

namespace inspan::emulator {

struct Progress {
    // If not, it waits for another stream, and is called again later.
    bool is_finished;
    // Whether it did something that waiting work may be looking for.
    bool has_signalled;
};

struct Work {
    // Each launch of a graph runs a fresh copy, so it may keep its state in itself. It may throw an Error.
    std::function<Progress(Random&)> advance;
    // What it adds to the counts. The name is empty for what is no kernel.
    std::string kernel_name;
    uint64_t bytes_to_host = 0;
    uint64_t exchanged_bytes_to_host = 0;
};

}  // namespace inspan::emulator
