// Takes a group of hosts from agents that have greeted to workers that have shaken hands over MPI.
#pragma once

#include "hosts/host_group.h"
#include "hosts/host_paths.h"

namespace inspan {

// Has every host try every address of every other. A failed connection is a result, not an error.
ConnectionCheck check_connections(HostGroup& group, Range ports);

struct Launched {
    std::unique_ptr<HostGroup> group;
    std::vector<std::string> machines;  // of each member; equal for those that share one
};

// Workers on these hosts of the cluster, or an error that says why not, within seconds.
Launched launch_workers(const Cluster& cluster, const std::vector<int>& hosts);

}  // namespace inspan
