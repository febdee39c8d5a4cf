// Starts workers, and has them find their hosts' devices.
#pragma once

#include "engine/front/replica.h"

namespace inspan {

struct Survey {
    std::unique_ptr<Replica> workers;
    std::vector<Device> devices;
};

// If our kernels crash or hang in their check, it starts other workers, which use ggml.
Survey survey_devices(const Cluster& cluster, DeviceQuery query);

}  // namespace inspan
