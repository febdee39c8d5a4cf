#include "graph/buffers.h"

#include <algorithm>

#include "base/range.h"

namespace inspan {
namespace {

struct SharedBuffer {
    Bytes bytes = 0;
    int busy_until = 0;
};

// The free buffer that is nearest in size. One that would have to double is left for smaller values.
int nearest_free(std::span<const SharedBuffer> buffers, const Lifetime& lifetime) {
    const auto misfit = [&](int index) {
        const Bytes spare = buffers[index].bytes - lifetime.bytes;
        return std::pair(spare < 0, std::abs(spare));
    };
    int best = -1;
    for (int i = 0; i < std::ssize(buffers); ++i) {
        if (buffers[i].busy_until >= lifetime.first || 2 * buffers[i].bytes < lifetime.bytes) continue;
        if (best < 0 || misfit(i) < misfit(best)) best = i;
    }
    return best;
}

}  // namespace

Buffers assign_buffers(std::span<const Lifetime> lifetimes) {
    std::vector<int> order;
    for (int i = 0; i < std::ssize(lifetimes); ++i) {
        if (lifetimes[i].bytes > 0) order.push_back(i);
    }
    std::ranges::stable_sort(order, {}, [&](int index) { return lifetimes[index].first; });
    Buffers result{std::vector(lifetimes.size(), -1), {0}};
    std::vector<SharedBuffer> buffers;
    for (const int index : order) {
        const Lifetime& lifetime = lifetimes[index];
        const bool inherits =
            lifetime.takes_over >= 0 && lifetimes[lifetime.takes_over].last == lifetime.first;
        int home = inherits ? result.homes[lifetime.takes_over] : -1;
        if (home < 0) home = nearest_free(buffers, lifetime);
        if (home < 0) {
            home = static_cast<int>(buffers.size());
            buffers.emplace_back();
        }
        buffers[home] = {std::max(buffers[home].bytes, lifetime.bytes), lifetime.last};
        result.homes[index] = home;
    }
    for (const SharedBuffer& buffer : buffers)
        result.offsets.push_back(result.offsets.back() + round_up(buffer.bytes, 256));
    return result;
}

}  // namespace inspan
