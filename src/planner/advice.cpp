#include "planner/advice.h"

#include <numeric>

#include "base/error.h"
#include "base/strings.h"
#include "formats/weight_format.h"
#include "planner/links.h"
#include "topology/description.h"

namespace inspan {
namespace {

std::optional<Candidate> best_that_fits(const Setting& setting, const Demand& demand) {
    Bytes room = 0;
    for (const DeviceSpec& device : setting.topology.devices) room += device.memory;
    if (setting.spec.bytes() - setting.spec.tensors[setting.spec.embedding].bytes() > room)
        return std::nullopt;
    try {
        std::vector<Candidate> found = search(setting, demand);
        return found.front().fits() ? std::optional(std::move(found.front())) : std::nullopt;
    } catch (const Error&) {
        // The change makes the request impossible, so it is no remedy.
        return std::nullopt;
    }
}

std::string smaller_format(const Setting& setting, const Demand& demand) {
    const std::vector<const char*> gguf{"Q8_0",   "Q6_K",   "Q5_K_M", "Q4_K_M", "Q4_K_S",  "IQ4_XS",
                                        "Q3_K_M", "IQ3_XS", "Q2_K",   "IQ2_S",  "IQ2_XXS", "IQ1_M"};

    for (const char* format : setting.engine.uses_ggml ? gguf : std::vector{"FP8", "AWQ-INT4"}) {
        ModelSpec spec = setting.spec;
        assign_format(spec, format);
        if (spec.bytes() >= setting.spec.bytes() ||
            !best_that_fits({spec, setting.topology, setting.engine}, demand))
            continue;
        const bool coarse = 8 * spec.bytes() < 3 * spec.parameters();
        return fmt::format("a smaller quantisation: {} ({}){}", format, format_bytes(spec.bytes()),
                           coarse ? ", at a clear loss of quality" : "");
    }
    return "";
}

std::string more_gpus(const Setting& setting, Demand demand, const HardwareCatalog& catalog) {
    const Topology& now = setting.topology;
    if (now.devices.back().is_cpu || !demand.memory.empty()) return "";
    demand.tp = demand.pp = demand.ep = demand.dp = 0;
    demand.form.reset();
    demand.shares.clear();
    constexpr int64_t per_node = 8;
    const int64_t node_size =
        now.hosts() > 1 ? std::ssize(now.devices) / now.hosts() : std::max(per_node, std::ssize(now.devices));
    // One at a time within a node, then by nodes, in growing strides.
    for (int64_t count = std::ssize(now.devices); count < 1024;) {
        count += count < node_size ? 1 : round_up(count / 8 + 1, node_size);
        Topology larger = now;
        larger.devices.resize(std::min(count, node_size), now.devices.back());
        larger = repeat_host(catalog, std::move(larger), divide_up(count, node_size), "");
        if (!best_that_fits({setting.spec, larger, setting.engine}, demand)) continue;
        return fmt::format("more GPUs: {} in all{}, with the added ones like the {}", count,
                           larger.hosts() > 1 ? fmt::format(" on {} nodes", larger.hosts()) : "",
                           now.devices.back().model);
    }
    return "";
}

}  // namespace

int64_t longest_context(const Setting& setting, const Demand& demand, const Layout& layout) {
    // Activations can grow with the context too, so the bound from the cache alone is searched below.
    int64_t fitting = layout.shortfall() <= 0 ? layout.plan.capacity.context : 0;
    int64_t bound = std::min(setting.spec.context, layout.pool_cells());
    Plan plan = layout.plan;
    plan.capacity.sequences = 1;
    plan.capacity.spare_slots =
        std::min(plan.capacity.spare_slots, demand.spare_slots(setting.spec.state, 1));
    for (plan.capacity.context = bound; fitting < bound;
         plan.capacity.context = std::min(bound, round_up((fitting + bound + 1) / 2, page_cells))) {
        if (evaluate(setting, demand, plan).fits()) {
            fitting = plan.capacity.context;
        } else {
            bound = round_up(plan.capacity.context, page_cells) - page_cells;
        }
    }
    return fitting;
}

int64_t most_users(const Layout& layout) {
    return layout.plan.dp * layout.pool_sequences(layout.plan.capacity.context);
}

std::vector<std::string> describe_shortfalls(const Setting& setting, const Layout& layout) {
    std::vector<size_t> order(layout.ranks.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {},
                      [&](size_t rank) { return std::pair(-layout.ranks[rank].shortfall(), rank); });
    std::vector<std::string> lines;
    for (const size_t rank : order) {
        const RankMemory& memory = layout.ranks[rank];
        if (memory.shortfall() <= 0 || lines.size() == 4) break;
        lines.push_back(fmt::format("{} needs {} and has {}: {} short", setting.topology.devices[rank].name,
                                    format_bytes(memory.total_bytes()), format_bytes(memory.available_bytes),
                                    format_bytes(memory.shortfall())));
    }
    return lines;
}

std::vector<std::string> nearest_fits(const Setting& setting, const Demand& demand,
                                      const HardwareCatalog& catalog) {
    std::vector<std::string> remedies{smaller_format(setting, demand)};
    Demand changed = demand;
    changed.cache_type = GGML_TYPE_Q8_0;
    if (best_that_fits(setting, changed)) remedies.emplace_back("a smaller cache type: --cache-type q8_0");
    changed = demand;
    changed.workload.users = 1;
    changed.context = std::min(page_cells, demand.context);
    changed.goal = Goal::throughput;
    if (const std::optional<Candidate> least = best_that_fits(setting, changed)) {
        const int64_t longest = longest_context(setting, changed, least->layout);
        const int64_t each =
            longest / divide_up(demand.workload.users, least->layout.plan.dp) / page_cells * page_cells;
        const int64_t users = least->layout.plan.dp *
                              (longest >= demand.context ? least->layout.pool_sequences(demand.context) : 0);
        if (each > 0 && each < demand.context)
            remedies.push_back(fmt::format("less context: --context {}", each));
        if (users > 0 && users < demand.workload.users)
            remedies.push_back(fmt::format("fewer users: --concurrency {}", users));
    }
    remedies.push_back(more_gpus(setting, demand, catalog));
    std::erase(remedies, "");
    return remedies;
}

std::vector<Candidate> with_link(const Setting& setting, const Demand& demand,
                                 std::span<const Candidate> candidates, const Link& link, bool is_fabric) {
    const Topology topology = with_limiting_link(setting.topology, link, is_fabric);
    std::vector<Candidate> repriced;
    for (const Candidate& candidate : candidates) {
        if (!candidate.fits()) continue;
        Layout layout = candidate.layout;
        reconnect(layout, topology);
        repriced.push_back(evaluate(setting, demand, std::move(layout)));
    }
    std::stable_sort(repriced.begin(), repriced.end(), ranks_before);
    return repriced;
}

std::vector<LinkOption> better_links(const Setting& setting, const Demand& demand,
                                     std::span<const Candidate> candidates, const HardwareCatalog& catalog) {
    const Topology& topology = setting.topology;
    if (topology.devices.size() == 1 || (topology.hosts() == 1 && topology.devices[0].is_cpu)) return {};
    std::vector<std::string> names{"10gbe", "100gbe", "ib-ndr", "ib-xdr"};
    if (topology.hosts() == 1)
        names = {"oculink", "pcie4x8", "pcie4x16",
                 topology.devices.size() == 2 && !topology.devices[0].has_hbm ? "nvlink-bridge" : "nvlink4"};
    std::vector<LinkOption> options;
    for (const std::string& name : names) {
        const CatalogLink found = catalog.link(name);
        if (found.link.bandwidth() < 1.2 * limiting_link(topology).bandwidth()) continue;
        const bool is_fabric = found.kind == CatalogLink::Kind::fabric;
        options.push_back({found.link.name + (is_fabric ? ", on GPUs that have it" : ""),
                           found.link.bandwidth(),
                           with_link(setting, demand, candidates, found.link, is_fabric).front()});
    }
    return options;
}

}  // namespace inspan
