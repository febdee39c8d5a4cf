// Runs the blocks of a launch in a seeded order, and sets aside those that wait for a flag.
#pragma once

#include "block.h"
#include "work.h"

namespace inspan::emulator {

Work kernel_work(Launch launch);

}  // namespace inspan::emulator
