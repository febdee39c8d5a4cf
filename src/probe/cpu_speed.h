// Times the engine's kernels on CPU devices.
#pragma once

#include <span>

#include "backend/ggml/devices.h"
#include "topology/topology.h"

namespace inspan {

// Devices with the same number of threads get the same figures.
std::vector<MeasuredSpeed> measure_cpus(std::span<const Device> devices);

}  // namespace inspan
