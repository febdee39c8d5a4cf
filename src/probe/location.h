// Where a device sits: its NUMA node and PCIe path from hwloc, its link state and NVLinks from NVML.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "nvml/nvml.h"

struct hwloc_topology;

namespace inspan {

class Locator {
public:
    // NVML is loaded at run time, and left out where there is no NVIDIA driver.
    explicit Locator(const char* nvml_library = Nvml::usual_library);

    // Both give words for a person, or nothing if nothing is known.
    std::string of_processors(std::span<const int> processors) const;
    // `bus_id` is like "0000:01:00.0".
    std::string of_gpu(const std::string& bus_id) const;

private:
    std::string ask_nvml(const std::string& bus_id) const;

    std::shared_ptr<hwloc_topology> topology_;
    Nvml nvml_;
};

}  // namespace inspan
