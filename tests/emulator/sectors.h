// Which 32-byte sectors a block's loads of weights touch. Lanes run one after another here, so the loads
// that a warp would make as one instruction are matched by their place in the source and by their turn.
#pragma once

#include <array>
#include <map>
#include <tuple>
#include <vector>

#include "counts.h"
#include "thread.h"

namespace inspan::emulator {

class SectorLog {
public:
    using Site = std::tuple<const char*, unsigned, unsigned>;  // file, line and column

    void note(unsigned thread, const Site& site, uintptr_t address, size_t bytes);
    // Also empties the log.
    void add_to(KernelCounts& totals);

private:
    // For each sector, a bit for each byte that some lane used.
    using Instruction = std::vector<std::pair<uintptr_t, uint32_t>>;

    struct Loads {
        std::array<size_t, warp_size> made_by_lane{};
        std::vector<Instruction> instructions;
    };

    std::map<std::pair<unsigned, Site>, Loads> by_warp_and_site_;
};

}  // namespace inspan::emulator
