// The options that say which model runs, where, and how it is split, which several commands share.
#pragma once

#include "cli/options.h"
#include "engine/front/placement.h"

namespace inspan {

// `fallback` is what the help gives as the default, if there is one.
void add_model_argument(Command& command, std::string& model, const std::string& fallback);
void add_device_options(Command& command, DeviceQuery& devices);
void add_host_options(Command& command, Cluster& cluster);
void add_split_options(Command& command, Demand& demand);
void add_timeout_option(Command& command, Placement& placement);
void add_trace_option(Command& command, Placement& placement);
// Hosts, devices, the split, and the options for starting a model.
void add_placement_options(Command& command, Placement& placement);

// Throws if a request of the workload is longer than --context, or else than the model's own limit.
void check_fits_context(const Demand& demand, const ModelSpec& spec);

}  // namespace inspan
