// Examines several hosts: each by itself, and the connections between them.
#pragma once

#include "doctor/report.h"
#include "hosts/cluster.h"
#include "hub/outline.h"

namespace inspan::doctor {

// A host that cannot be started is a finding, not an exception.
Report examine_cluster(const Cluster& cluster, const std::optional<ModelOutline>& model);

}  // namespace inspan::doctor
