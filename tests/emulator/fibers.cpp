#include "fibers.h"

#include <sys/mman.h>

#include "status.h"

namespace inspan::emulator {
namespace {

// A guard page for each stack would take more mappings than a process may have, so the build limits the size
// of a kernel's frame instead. The odd part spreads the tops of the stacks over the sets of the caches.
constexpr size_t stack_bytes = (128 << 10) + 4096 + 320;
constexpr size_t stacks_in_slab = 512;
constexpr size_t slab_bytes = stacks_in_slab * stack_bytes;

}  // namespace

FiberPool::~FiberPool() {
    for (std::byte* slab : slabs_) munmap(slab, slab_bytes);
}

void FiberPool::reserve(size_t count) {
    while (idle_.size() + slabs_.size() * stacks_in_slab - made_ < count) {
        void* const slab = mmap(nullptr, slab_bytes, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        require(slab != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY, "the host cannot map more stacks");
        // Most stacks use one page.
        madvise(slab, slab_bytes, MADV_NOHUGEPAGE);
        slabs_.push_back(static_cast<std::byte*>(slab));
    }
}

Fiber FiberPool::make_fiber() {
    std::byte* const top = slabs_[made_ / stacks_in_slab] + (made_ % stacks_in_slab + 1) * stack_bytes;
    ++made_;
    return boost::context::detail::make_fcontext(top, stack_bytes, entry_);
}

}  // namespace inspan::emulator
