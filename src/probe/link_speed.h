// Times copies over a device's link in both directions, and checks the bytes that arrive.
#pragma once

#include <span>

#include "probe/gpu_speed.h"

namespace inspan {

// `budget_s` is for each size and direction. Both throw if a copy is wrong.
Link measure_gpu_link(GpuJobs& gpu, const std::string& name, double budget_s);
std::vector<Link> measure_cpu_links(std::span<const Device> devices, double budget_s);
// After measure_gpu_link of `from`. It has no name if the driver offers no such copies, or if they are wrong.
Link measure_peer_link(GpuJobs& from, GpuJobs& to, double budget_s);

// Values that differ at every position and for every `seed`, so that no stale or shifted copy passes.
void fill_pattern(std::span<float> values, size_t seed);
void check_pattern(std::span<const float> values, size_t seed, const std::string& device);

}  // namespace inspan
