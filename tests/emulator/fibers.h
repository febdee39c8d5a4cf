// The idle fibers of one host thread. The last to be given back is the first to be taken, for the caches'
// sake.
#pragma once

#include <vector>

#include "thread.h"

namespace inspan::emulator {

class FiberPool {
public:
    using Entry = void (*)(boost::context::detail::transfer_t);

    explicit FiberPool(Entry entry) : entry_(entry) {}
    FiberPool(const FiberPool&) = delete;
    FiberPool& operator=(const FiberPool&) = delete;
    ~FiberPool();

    // Makes sure of `count` calls of take(), which runs where nothing may throw.
    void reserve(size_t count);

    Fiber take() {
        if (idle_.empty()) return make_fiber();
        const Fiber fiber = idle_.back();
        idle_.pop_back();
        return fiber;
    }

    // Where the calling fiber's place is to be stored when it has left.
    Fiber* give_back() { return &idle_.emplace_back(); }

private:
    Fiber make_fiber();

    Entry entry_;
    std::vector<Fiber> idle_;
    std::vector<std::byte*> slabs_;
    size_t made_ = 0;
};

}  // namespace inspan::emulator
