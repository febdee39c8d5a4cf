// The worker process: it owns the devices and runs the scheduler, and may die without taking the
// front process with it.
#pragma once

namespace inspan {

// Serves the front process until that closes the connection, then ends the process.
[[noreturn]] void run_worker();

}  // namespace inspan
