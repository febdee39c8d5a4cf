#include "engine/front/host.h"

#include "engine/front/survey.h"
#include "probe/probe.h"

namespace inspan {
namespace {

// A topology numbers its hosts without gaps.
void place_on_hosts(Topology& topology, const std::vector<Device>& devices) {
    for (size_t i = 0; i < devices.size(); ++i) {
        topology.devices[i].name = devices[i].label();
        topology.devices[i].host =
            i == 0 ? 0 : topology.devices[i - 1].host + int{devices[i].host != devices[i - 1].host};
    }
}

}  // namespace

Topology unmeasured_hosts(const std::vector<Device>& devices) {
    Topology topology = unmeasured_host(devices);
    place_on_hosts(topology, devices);
    // An ordinary network, so that sums are overlapped.
    topology.network = {"an unmeasured network", Curve::line(50e-6, 1.25e9), Curve::line(50e-6, 1.25e9)};
    return topology;
}

Topology measure_host(Replica& workers, const std::vector<Device>& devices, Freshness freshness) {
    // Hosts that are containers of one machine compete for its memory, so one worker times all their cores
    // together.
    const bool only_cpus = std::ranges::all_of(devices, &Device::is_cpu);
    std::vector<ProbeQuery> queries(workers.hosts().size(), {{}, freshness == Freshness::anew});
    std::vector<std::pair<int, size_t>> places;
    for (const Device& device : devices) {
        const int own = workers.member_of(device);
        const int member = only_cpus ? workers.first_on_same_machine(own) : own;
        places.emplace_back(member, queries[member].devices.size());
        queries[member].devices.push_back(device);
    }
    const Json answers = workers.ask("probe", [&](int member) { return Json(queries[member]); });
    Topology topology;
    for (const auto& [member, index] : places)
        topology.devices.push_back(answers[member].at("devices").at(index));
    place_on_hosts(topology, devices);
    if (queries.size() > 1) topology.network = workers.ask("network", [](int) { return Json(); })[0];
    return topology;
}

Topology measure_host(const Cluster& cluster, const DeviceQuery& query, Freshness freshness) {
    const Survey survey = survey_devices(cluster, query);
    return measure_host(*survey.workers, survey.devices, freshness);
}

}  // namespace inspan
