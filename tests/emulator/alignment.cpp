// Takes the place of the sanitizer's run time in a module of kernels, so that a misaligned access fails the
// kernel as it does on a GPU.
#include "thread.h"

namespace {

// What the compiler records of each access.
struct Access {
    const char* file;
    unsigned line, column;
    const void* type;
    unsigned char log_alignment;
};

}  // namespace

// NOLINTNEXTLINE(bugprone-reserved-identifier): the compiler calls it by this name.
extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* description, void* address) {
    const auto* access = static_cast<const Access*>(description);
    inspan::emulator::fail_misaligned(address, size_t{1} << access->log_alignment, access->file,
                                      access->line);
}
