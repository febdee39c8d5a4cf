// The devices of a replica's hosts as a Topology, measured or not.
#pragma once

#include "engine/front/replica.h"
#include "topology/topology.h"

namespace inspan {

enum class Freshness { cached, anew };

// `devices` are in the order of their hosts, all of which `workers` must be on.
Topology measure_host(Replica& workers, const std::vector<Device>& devices, Freshness freshness);
// Likewise, on workers that are started for it.
Topology measure_host(const Cluster& cluster, const DeviceQuery& query, Freshness freshness);

// Their memory alone, for when the split is given and no speed matters.
Topology unmeasured_hosts(const std::vector<Device>& devices);

}  // namespace inspan
