#include "sectors.h"

#include <algorithm>
#include <bit>

namespace inspan::emulator {

constexpr size_t sector_bytes = 32;

// A load is as aligned as it is large, so it lies in one sector.
void SectorLog::note(unsigned thread, const Site& site, uintptr_t address, size_t bytes) {
    Loads& loads = by_warp_and_site_[{thread / warp_size, site}];
    const size_t turn = loads.made_by_lane[thread % warp_size]++;
    if (turn == loads.instructions.size()) loads.instructions.emplace_back();
    Instruction& sectors = loads.instructions[turn];
    auto sector = std::ranges::find(sectors, address / sector_bytes, &Instruction::value_type::first);
    if (sector == sectors.end()) sector = sectors.emplace(sector, address / sector_bytes, 0);
    sector->second |= ((1U << bytes) - 1) << address % sector_bytes;
}

void SectorLog::add_to(KernelCounts& totals) {
    uint64_t used = 0, touched = 0;
    for (const auto& [key, loads] : by_warp_and_site_) {
        for (const Instruction& sectors : loads.instructions) {
            for (const auto& [sector, bytes] : sectors) used += std::popcount(bytes);
            touched += sectors.size() * sector_bytes;
        }
    }
    totals.weight_bytes_loaded += used;
    totals.weight_sector_bytes += touched;
    by_warp_and_site_.clear();
}

}  // namespace inspan::emulator
