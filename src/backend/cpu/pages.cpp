#include "backend/cpu/pages.h"

#include <sys/mman.h>

#include "base/error.h"
#include "base/range.h"

namespace inspan {

Pages::Pages(Bytes bytes, Size size) : bytes_(round_up(bytes + 1, 4 * kibibyte)) {
    void* mapped = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw does_not_fit("the system refused {} of memory", format_bytes(bytes));
    data_ = static_cast<std::byte*>(mapped);
    advise(size);
}

void Pages::advise(Size size) const {
    madvise(data_, bytes_, size == Size::huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

// Before Linux 6.1 this fails, and the system gets round to it by itself.
void Pages::join(std::span<std::byte> written) {
    constexpr int collapse = 25;  // MADV_COLLAPSE, which our C library's headers predate
    constexpr Bytes huge_page = 2 * mebibyte;
    const auto before = static_cast<Bytes>(reinterpret_cast<uintptr_t>(written.data()) % huge_page);
    madvise(written.data() - before, round_up(before + std::ssize(written), huge_page), collapse);
}

Pages::~Pages() {
    munmap(data_, bytes_);
}

std::byte* Pages::take(Bytes bytes) {
    if (taken_ + bytes > bytes_) throw failure("internal error: more memory was taken than reserved");
    return data_ + std::exchange(taken_, taken_ + round_up(bytes, 64));
}

}  // namespace inspan
