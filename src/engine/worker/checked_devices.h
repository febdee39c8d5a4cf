// Finds a worker's devices, and lets our CUDA kernels have only the GPUs on which they pass their check.
#pragma once

#include "engine/protocol.h"

namespace inspan {

// The GPUs that pass stay open.
std::vector<Device> find_checked_devices(const DeviceQuery& query, const Announce& announce);

}  // namespace inspan
