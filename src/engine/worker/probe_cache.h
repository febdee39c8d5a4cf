// A probe of this machine, with its slow part kept in the cache. It runs in a worker.
#pragma once

#include "backend/ggml/devices.h"
#include "topology/topology.h"

namespace inspan {

// Unless `anew`, device speeds come from the cache if it has them for this hardware and these cores. Links
// can renegotiate, so they are always measured.
Topology probe_with_cache(const std::vector<Device>& devices, bool anew);

}  // namespace inspan
