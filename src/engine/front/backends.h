// Switches GPUs between our CUDA kernels and ggml, to suit a model or --backend.
#pragma once

#include "backend/ggml/devices.h"
#include "graph/model_spec.h"
#include "topology/topology.h"

namespace inspan {

// Gives ggml the devices where our kernels cannot take this model as it is. Throws if there is no way to run
// it.
void suit_backends(std::vector<Device>& devices, const ModelSpec& spec);
// The same for a plan, after `forced` (or "") has had its way. A described GPU is taken to have ggml too.
void suit_backends(Topology& topology, const ModelSpec& spec, const std::string& forced);

}  // namespace inspan
