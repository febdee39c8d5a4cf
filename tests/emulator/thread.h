// A GPU's threads as fibers: what compiled kernels and the emulator's library both know of them.
#pragma once

#include <boost/context/detail/fcontext.hpp>
#include <cstddef>
#include <cstdint>

// For what kernels call in their inner loops. Alignment is checked for the kernels' accesses, not for ours.
#define EMULATOR_INLINE __attribute__((always_inline, no_sanitize("alignment"))) inline

namespace inspan::emulator {

constexpr int warp_size = 32;

// What KERNEL leaves in a module, as the symbol inspan_kernel_NAME.
struct Kernel {
    void (*run)(const void* parameters);
    void (*clear_padding)(void* parameters);
    size_t parameter_bytes;
    unsigned most_threads;
};

struct Index {
    unsigned x, y, z;
};

// Boost's lowest layer, since only its jump can be inlined into a kernel. A return after a jump is always
// mispredicted, so every wrapper would double the price of a shuffle.
using Fiber = boost::context::detail::fcontext_t;

struct Block;
struct Warp;

// The part of a block that its kernel sees.
struct BlockView {
    Index index, size, grid;
    void* shared_memory;
};

struct Thread {
    Fiber fiber;  // null until it first yields
    Warp* warp;
    BlockView* block;
    Index index;
    uint32_t bit;  // in its warp's masks
    uint32_t barriers;
    uint32_t flag_reads;
    const uint32_t* last_flag;
    uint64_t tile_calls;  // a hash of them and their arguments
};

// Bit i of a mask stands for lanes[i]. They are in the order in which they run, which is not that of their
// indices.
struct Warp {
    uint32_t live, ready, at_warp_barrier, at_block_barrier, spinning;
    uint32_t tile_holder;
    // Counts warp barriers. A shuffled value is stored with it, which tells a fresh one from a stale one.
    uint32_t round;
    uint64_t shuffled[2][warp_size];
    Thread lanes[warp_size];
};

// Null outside kernels. The default model would call __tls_get_addr, since the library is loaded late.
extern __thread Thread* running __attribute__((tls_model("initial-exec")));

extern bool byte_products_are_wrong;
extern bool sectors_are_counted;

// Makes another thread the running one, once the caller has put itself into one of its warp's masks. Returns
// where to jump, or null if the caller is to go on.
Fiber choose_fiber();
// Returns whether the running thread must now yield.
bool arrive_at_block_barrier();
uint32_t poll_flag(const uint32_t* flag);
void note_written_flag();
void note_weight_load(const void* source, size_t bytes, const char* file, unsigned line, unsigned column);
uint64_t clock_nanoseconds();
[[noreturn]] void fail_misaligned(const void* address, size_t alignment, const char* file, unsigned line);

// A fiber's place is known only once it has left, so the one that it jumps to stores it in `left`.
EMULATOR_INLINE void jump(Fiber target, Fiber* left) {
    const auto arrival = boost::context::detail::jump_fcontext(target, static_cast<void*>(left));
    *static_cast<Fiber*>(arrival.data) = arrival.fctx;
}

EMULATOR_INLINE void yield() {
    Thread* const self = running;
    Warp* const warp = self->warp;
    Fiber target = nullptr;
    if (warp->ready != 0) {
        Thread* const next = &warp->lanes[__builtin_ctz(warp->ready)];
        target = next->fiber;
        if (target != nullptr) {
            warp->ready &= warp->ready - 1;
            running = next;
        }
    }
    if (target == nullptr) target = choose_fiber();
    if (target != nullptr) jump(target, &self->fiber);
}

EMULATOR_INLINE void wait_for_warp() {
    running->warp->at_warp_barrier |= running->bit;
    yield();
}

EMULATOR_INLINE void wait_for_block() {
    if (arrive_at_block_barrier()) yield();
}

// A lane that has returned, or is at another kind of barrier, gives poison.
EMULATOR_INLINE uint32_t exchange_with_lane(uint32_t value, unsigned lane_mask) {
    Warp* const warp = running->warp;
    const unsigned lane = running->index.x % warp_size;
    const uint32_t round = warp->round;
    warp->shuffled[round % 2][lane] = uint64_t{round} << 32 | value;
    wait_for_warp();
    const uint64_t other = warp->shuffled[round % 2][(lane ^ lane_mask) % warp_size];
    return other >> 32 == round ? static_cast<uint32_t>(other) : ~0U;
}

}  // namespace inspan::emulator
