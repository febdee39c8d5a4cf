// Turns a kernel's illegal access into an error of its context, and explains the host's before it dies.
#pragma once

namespace inspan::emulator {

void catch_illegal_accesses();

}  // namespace inspan::emulator
