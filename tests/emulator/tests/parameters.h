// The one argument of every kernel that tests the emulator.
#pragma once

#include <cstdint>

namespace inspan::cuda {

struct Trial {
    void* output;
    const void* input;
    const void* second_input;
    int number;
};

}  // namespace inspan::cuda
