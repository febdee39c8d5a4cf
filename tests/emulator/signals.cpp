#include "signals.h"

#include <csignal>

#include "allocations.h"
#include "block.h"

namespace inspan::emulator {
namespace {

std::array<struct sigaction, NSIG> earlier_actions;

std::string explain_to_kernel(const void* address) {
    const Block& block = *static_cast<Block*>(running->block);
    const auto place = reinterpret_cast<uintptr_t>(address);
    if (const size_t offset = place - reinterpret_cast<uintptr_t>(block.shared_memory); offset < 512 << 10)
        return std::format("byte {} of only {} of shared memory", offset, block.launch->shared_bytes);
    const std::string known = explain_address(place);
    return known.empty() ? std::format("the address {}", address) : known;
}

// These signals come from the instruction that was running, never from within the allocator, so the handler
// may build strings.
void on_fault(int number, siginfo_t* details, void*) {
    const bool was_sent = details->si_code <= 0;
    if (running != nullptr && !was_sent) {
        if (number == SIGFPE) fail_kernel({CUDA_ERROR_LAUNCH_FAILED, "divided an integer by zero"});
        fail_kernel({CUDA_ERROR_ILLEGAL_ADDRESS, "touched " + explain_to_kernel(details->si_addr)});
    }
    const std::string known = was_sent ? "" : explain_address(reinterpret_cast<uintptr_t>(details->si_addr));
    if (!known.empty()) report("the host", {CUDA_ERROR_ILLEGAL_ADDRESS, "touched " + known});
    // On return the instruction faults again.
    sigaction(number, &earlier_actions[number], nullptr);
    if (was_sent) raise(number);
}

}  // namespace

void catch_illegal_accesses() {
    struct sigaction action{};
    action.sa_sigaction = on_fault;
    // The handler leaves by a jump, which would leave the signal blocked.
    action.sa_flags = SA_SIGINFO | SA_NODEFER;
    for (const int number : {SIGSEGV, SIGBUS, SIGFPE}) sigaction(number, &action, &earlier_actions[number]);
}

}  // namespace inspan::emulator
