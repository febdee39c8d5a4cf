#include "block.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <optional>
#include <utility>

#include "allocations.h"
#include "fibers.h"

namespace inspan::emulator {

__thread Thread* running __attribute__((tls_model("initial-exec"))) = nullptr;

namespace {

constexpr size_t shared_room = 256 << 10;  // more than any GPU has; the guard is as large
constexpr size_t shared_alignment = 128;

void run_threads(boost::context::detail::transfer_t arrival);

// What a host thread needs to run blocks.
struct Runner {
    FiberPool pool{run_threads};
    Fiber caller = nullptr;  // in Block::run
    std::optional<Error> error;
};

// A pointer, because the whole library's thread-local data must fit into the little that is left for it.
__thread Runner* runner = nullptr;

Block& running_block() {
    return *static_cast<Block*>(running->block);
}

size_t padded_shared_bytes(const Launch& launch) {
    return (launch.shared_bytes + shared_alignment - 1) / shared_alignment * shared_alignment;
}

void shuffle_warps(Block& block) {
    for (unsigned i = 0; i < block.warp_count; ++i) {
        const unsigned other = block.random.below(i + 1);
        block.order[i] = block.order[other];
        block.order[other] = i;
    }
    block.turn = 0;
}

// For when no warp can go on by itself. Returns whether that released any.
bool pass_block_barrier(Block& block) {
    uint32_t live = 0, spinning = 0, at_warp_barrier = 0;
    for (unsigned i = 0; i < block.warp_count; ++i) {
        live |= block.warps[i].live;
        spinning |= block.warps[i].spinning;
        at_warp_barrier |= block.warps[i].at_warp_barrier;
    }
    block.is_finished = live == 0;
    if (live == 0 || spinning != 0) return false;
    if (at_warp_barrier != 0) {
        fail_kernel({CUDA_ERROR_LAUNCH_FAILED,
                     "some lanes of a warp wait in a shuffle or __syncwarp, and others in __syncthreads"});
    }
    for (unsigned i = 0; i < block.warp_count; ++i)
        block.warps[i].ready = std::exchange(block.warps[i].at_block_barrier, 0);
    shuffle_warps(block);
    return true;
}

// Null if none can run.
Thread* next_thread(Block& block) {
    do {
        for (; block.turn < block.warp_count; ++block.turn) {
            Warp& warp = block.warps[block.order[block.turn]];
            if (warp.ready == 0 && warp.live != 0 && warp.at_warp_barrier == warp.live) {
                warp.ready = std::exchange(warp.at_warp_barrier, 0);
                ++warp.round;
            }
            if (warp.ready != 0) {
                Thread* const next = &warp.lanes[__builtin_ctz(warp.ready)];
                warp.ready &= warp.ready - 1;
                return next;
            }
        }
    } while (pass_block_barrier(block));
    return nullptr;
}

Fiber fiber_of(const Thread* thread) {
    return thread == nullptr          ? runner->caller
           : thread->fiber != nullptr ? thread->fiber
                                      : runner->pool.take();
}

void finish_thread(Thread& thread) {
    Warp& warp = *thread.warp;
    warp.live &= ~thread.bit;
    if (warp.live != 0) return;
    for (const Thread& lane : warp.lanes) {
        if (lane.tile_calls != thread.tile_calls) {
            fail_kernel(
                {CUDA_ERROR_LAUNCH_FAILED,
                 "the lanes of its warp did not make the same calls on tiles, with the same arguments"});
        }
    }
}

// A fiber goes straight on to the next thread if that has not started, so only waiting threads hold stacks.
void run_threads(boost::context::detail::transfer_t arrival) {
    *static_cast<Fiber*>(arrival.data) = arrival.fctx;
    while (true) {
        Block& block = running_block();
        block.launch->kernel->run(block.launch->parameters.data());
        finish_thread(*running);
        running = next_thread(block);
        if (running == nullptr || running->fiber != nullptr)
            jump(fiber_of(running), runner->pool.give_back());
    }
}

}  // namespace

Block::Block() : BlockView{} {
    void* const mapped = mmap(nullptr, 2 * shared_room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(mapped != MAP_FAILED && mprotect(mapped, shared_room, PROT_READ | PROT_WRITE) == 0,
            CUDA_ERROR_OUT_OF_MEMORY, "the host cannot map shared memory");
    shared_end = static_cast<std::byte*>(mapped) + shared_room;
}

Block::~Block() {
    munmap(shared_end - shared_room, 2 * shared_room);
}

void Block::start(const Launch& of, Index at, uint64_t seed) {
    launch = &of;
    index = at;
    size = {of.threads, 1, 1};
    grid = of.grid;
    shared_memory = shared_end - padded_shared_bytes(of);
    std::memset(shared_memory, poison, padded_shared_bytes(of));
    random = {seed};
    warp_count = of.threads / warp_size;
    if (warps.size() < warp_count) warps.resize(warp_count);
    for (unsigned number = 0; number < warp_count; ++number) {
        Warp& warp = warps[number];
        const uint64_t drawn = random.next();
        // Any odd step visits every lane.
        const unsigned first = drawn, step = drawn >> 8 | 1;
        warp.live = warp.ready = ~0U;
        warp.tile_holder = 1U << (drawn >> 16) % warp_size;
        ++warp.round;
        for (unsigned place = 0; place < warp_size; ++place) {
            const unsigned thread = number * warp_size + (first + place * step) % warp_size;
            warp.lanes[place] = {.warp = &warp, .block = this, .index = {thread, 0, 0}, .bit = 1U << place};
        }
    }
}

bool Block::run() {
    if (runner == nullptr) {
        static thread_local const auto owned = std::make_unique<Runner>();
        runner = owned.get();
    }
    for (unsigned i = 0; i < warp_count; ++i) warps[i].ready |= std::exchange(warps[i].spinning, 0);
    shuffle_warps(*this);
    runner->pool.reserve(launch->threads);
    running = next_thread(*this);
    jump(fiber_of(running), &runner->caller);
    if (runner->error) throw Error(*std::exchange(runner->error, std::nullopt));
    if (!is_finished) return false;
    const bool is_intact =
        std::all_of(static_cast<std::byte*>(shared_memory) + launch->shared_bytes, shared_end,
                    [](std::byte value) { return value == std::byte{poison}; });
    require(is_intact, CUDA_ERROR_ILLEGAL_ADDRESS,
            "kernel {}, block ({}, {}, {}): wrote past its {} bytes of shared memory", launch->name, index.x,
            index.y, index.z, launch->shared_bytes);
    if (sectors_are_counted) sectors.add_to(counts_of_kernel(launch->name));
    return true;
}

Fiber choose_fiber() {
    const Thread* const self = running;
    running = next_thread(running_block());
    return running == self ? nullptr : fiber_of(running);
}

bool arrive_at_block_barrier() {
    if (++running->barriers == running_block().launch->missing_barrier) return false;
    running->warp->at_block_barrier |= running->bit;
    return true;
}

// The first look at a flag does not yield, since it often finds what it wants, and a block that is set aside
// keeps a stack for each thread. The count catches a loop over several flags.
uint32_t poll_flag(const uint32_t* flag) {
    if (reinterpret_cast<uintptr_t>(flag) % sizeof *flag != 0)
        fail_kernel({CUDA_ERROR_MISALIGNED_ADDRESS, "a flag is not aligned to 4 bytes"});
    if (std::exchange(running->last_flag, flag) == flag || ++running->flag_reads % 64 == 0) {
        running->warp->spinning |= running->bit;
        yield();
    }
    return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}

void note_written_flag() {
    running_block().wrote_flag = true;
}

void note_weight_load(const void* source, size_t bytes, const char* file, unsigned line, unsigned column) {
    running_block().sectors.note(running->index.x, {file, line, column}, reinterpret_cast<uintptr_t>(source),
                                 bytes);
}

uint64_t clock_nanoseconds() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void fail_misaligned(const void* address, size_t alignment, const char* file, unsigned line) {
    fail_kernel({CUDA_ERROR_MISALIGNED_ADDRESS,
                 std::format("{}:{}: {} is not aligned to {} bytes", file, line, address, alignment)});
}

// The block's fibers are abandoned. Their stacks go with the context, which can run nothing more.
void fail_kernel(const Error& error) {
    const Block& block = running_block();
    runner->error = {error.status, std::format("kernel {}, block ({}, {}, {}), thread {}: {}",
                                               block.launch->name, block.index.x, block.index.y,
                                               block.index.z, running->index.x, error.message)};
    Thread* const self = std::exchange(running, nullptr);
    jump(runner->caller, &self->fiber);
    std::abort();
}

}  // namespace inspan::emulator
