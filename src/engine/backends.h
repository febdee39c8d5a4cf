// Which backend runs each GPU: our CUDA kernels where they are right and the faster, and otherwise ggml.
#pragma once

#include "engine/replica.h"
#include "model/spec.h"

namespace inspan {

// For a worker. It checks our kernels on each NVIDIA GPU that the query names, and keeps those open
// that pass.
std::vector<Device> find_checked_devices(const DeviceQuery& query, const Announce& announce);

struct Survey {
    std::unique_ptr<Replica> workers;
    std::vector<Device> devices;
};

// For the front process. If the kernels crash or hang in that check, it starts other workers, which use ggml.
Survey survey_devices(const Cluster& cluster, DeviceQuery query);

// Gives ggml the devices where our kernels cannot take this model as it is. Throws if there is no way to run
// it.
void suit_backends(std::vector<Device>& devices, const ModelSpec& spec);
// The same for a plan, after `forced` (or "") has had its way. A described GPU is taken to have ggml too.
void suit_backends(Topology& topology, const ModelSpec& spec, const std::string& forced);

}  // namespace inspan
