// Which backend runs each GPU: our CUDA kernels where they are right and the faster, and otherwise ggml.
#pragma once

#include "engine/protocol.h"
#include "model/spec.h"

namespace inspan {

// For a worker. It checks our kernels on each NVIDIA GPU that the query names.
std::vector<Device> find_checked_devices(const DeviceQuery& query);

// Gives ggml the devices where our kernels cannot take this model as it is. Throws if there is no way to run
// it.
void suit_backends(std::vector<Device>& devices, const ModelSpec& spec);

}  // namespace inspan
