#include "engine/path_trial.h"

#include <cstring>
#include <set>

#include "base/error.h"
#include "base/log.h"

namespace inspan {

Jury::Jury(const PathTrial& trial)
    : trial_(trial), endpoint_(trial.mailboxes, trial.rank), group_(endpoint_, trial.stage, Wire::f32) {}

std::vector<float> Jury::summed(std::vector<float> values) {
    group_.start_sum(values);
    group_.finish_sum(values);
    return values;
}

void Jury::check_host_path() {
    // These sizes take both algorithms, and a slow network carries them quickly.
    for (const int64_t count : {4096, 65536}) {
        if (summed(known_terms({trial_.member(), trial_.member() + 1}, count)) ==
            known_terms({0, trial_.stage.size()}, count))
            continue;
        throw failure(
            "known values came back wrong from a sum over the ranks: memory or the network is corrupting "
            "data");
    }
}

bool Jury::may_try_nccl(bool own) {
    std::set<std::pair<int, std::string>> cards;
    for (const Device& device : trial_.devices) cards.emplace(device.host, device.name);
    return all_agree(own && cards.size() == trial_.devices.size() && trial_.allows(nccl_path) &&
                     Nccl::is_installed());
}

std::shared_ptr<Nccl> Jury::start_nccl() {
    Nccl::Id id{};
    if (trial_.member() == 0) {
        id = Nccl::make_id();
        const auto bytes = std::as_bytes(std::span(id));
        for (int rank = trial_.rank + 1; rank < trial_.stage.end; ++rank)
            endpoint_.send(rank, {bytes.begin(), bytes.end()});
    } else {
        std::memcpy(id.data(), endpoint_.receive(trial_.stage.begin, id.size()).data(), id.size());
    }
    return std::make_shared<Nccl>(id, trial_.member(), trial_.stage.size());
}

bool Jury::passes(const char* path, const std::function<bool()>& is_right) {
    trial_.announce(path, true);
    const bool passed = all_agree(is_right());
    trial_.announce(path, false);
    if (!passed && trial_.member() == 0)
        note("warning: {} returned wrong sums, and is not used. {}", path, likely_cause(path, false));
    return passed;
}

// For exactness, ranks past 256 add zeros.
std::vector<float> known_terms(Range members, int64_t count) {
    std::vector<float> values(count);
    for (int64_t member = members.begin; member < std::min<int64_t>(members.end, 256); ++member) {
        for (int64_t i = 0; i < count; ++i) values[i] += static_cast<float>((i * 7 + member * 1009) % 65521);
    }
    return values;
}

std::string likely_cause(const std::string& path, bool across_hosts) {
    if (path == host_memory_path)
        return "The usual cause is a GPU that cannot run two ranks' kernels at once, or a faulty riser. "
               "`inspan doctor` can tell";
    const bool is_nccl = path == nccl_path;
    return fmt::format(
        "The usual cause is {}peer-to-peer copying that the driver offers and ACS or the IOMMU breaks{}. "
        "`inspan doctor` can tell",
        is_nccl && across_hosts ? "a firewall, since NCCL takes any free port, or " : "",
        is_nccl ? " (try NCCL_P2P_DISABLE=1)" : "");
}

}  // namespace inspan
