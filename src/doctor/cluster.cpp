#include "doctor/cluster.h"

#include <numeric>

#include "base/strings.h"
#include "doctor/hardware.h"
#include "doctor/interfaces.h"
#include "doctor/reader.h"
#include "hosts/launch.h"

namespace inspan::doctor {
namespace {

using enum Severity;
using enum Certainty;

// NCCL and Gloo listen wherever the kernel puts them, which on Linux is from 32768 to 60999.
constexpr Range ephemeral_ports{47300, 47400};
const char* const check_source = "connection check";
const char* const open_ports_risk = "These ports have no authentication: open them to the peers alone.";

// The check's own words: its attempts become the evidence, and the rest the fix.
Finding explain_failure(const ConnectionCheck& check, int here, int there) {
    Finding finding{.id = "hosts-not-connected",
                    .severity = error,
                    .certainty = certain,
                    .summary = fmt::format("{} and {} cannot connect in both directions.",
                                           check.hosts[here].name, check.hosts[there].name)};
    std::vector<std::string> advice;
    std::string direction;
    for (const std::string& line : split(explain_no_path(check, here, there), '\n')) {
        if (has(line, " cannot connect to .*:$")) {
            direction = line;
        } else if (has(line, R"(^\S+ port \d+ \()")) {
            finding.evidence.push_back({check_source, 0, fmt::format("{} {}", direction, line)});
        } else {
            advice.push_back(line.starts_with("sudo ") ? fmt::format("`{}`", line) : line);
        }
    }
    finding.fix = fmt::format("{}", fmt::join(advice, " "));
    if (finding.evidence.empty()) finding.evidence.push_back({check_source, 0, advice.front()});
    if (path_between(check, here, there, false)) {
        finding.id = "wrong-interface";
    } else if (has(finding.fix, "likely cause is .{1,4}firewall")) {
        finding.id = "firewall-blocks-ports";
        finding.certainty = suspected;
        finding.fix += " NCCL and Gloo take any free port, so for them allow all TCP from the peer.";
        finding.risk = open_ports_risk;
    } else if (has(finding.fix, "an MTU")) {
        finding.id = "mtu-mismatch";
        finding.certainty = suspected;
    }
    return finding;
}

void judge_pair(const ConnectionCheck& check, const ConnectionCheck& ephemeral, int here, int there,
                Report& report) {
    const std::optional<HostPath> path = path_between(check, here, there);
    if (!path) return report.findings.push_back(explain_failure(check, here, there));
    const std::string& a = check.hosts[here].name;
    const std::string& b = check.hosts[there].name;
    const int64_t megabits = std::min(path->here.megabits, path->there.megabits);
    report.examined.push_back(
        fmt::format("{} ({}, {}) and {} ({}, {}) connect both ways{}", a, path->here.name, path->here.address,
                    b, path->there.name, path->there.address,
                    megabits > 0 ? fmt::format(", at a stated {} Mbit/s", megabits) : ""));
    if (path_between(ephemeral, here, there)) return;
    report.findings.push_back({"firewall-blocks-ports", warning, certain,
                               fmt::format("{} and {} connect on inspan's ports, but not on the ports that "
                                           "the kernel picks for NCCL and Gloo.",
                                           a, b),
                               explain_failure(ephemeral, here, there).evidence,
                               fmt::format("Allow all TCP between them, as with `sudo ufw allow from {}` on "
                                           "{} and `sudo ufw allow from {}` on {}, or in the "
                                           "cloud's security group.",
                                           path->there.address, a, path->here.address, b),
                               open_ports_risk});
}

// Empty unless the host has a path to every other.
std::vector<std::string> working_interfaces(const ConnectionCheck& check, int host) {
    for (int other = 0; other < std::ssize(check.hosts); ++other) {
        if (other != host && !path_between(check, host, other)) return {};
    }
    return verified_interfaces(check, host);
}

std::string launch_line(const CheckedHost& host, const std::vector<std::string>& names) {
    const std::string list = fmt::format("{}", fmt::join(names, ","));
    // NCCL matches by prefix, so eth1 needs an equals sign where there is an eth10.
    const bool is_ambiguous = std::ranges::any_of(host.facts.interfaces, [&](const inspan::Interface& other) {
        return std::ranges::any_of(names, [&](const std::string& name) {
            return other.name != name && other.name.starts_with(name);
        });
    });
    return fmt::format("export NCCL_SOCKET_IFNAME={} GLOO_SOCKET_IFNAME={} NCCL_DEBUG=WARN",
                       shell_word(is_ambiguous ? "=" + list : list), shell_word(list));
}

// The first host that cannot reach this address of `host`, or null.
const CheckedHost* cut_off_from(const ConnectionCheck& check, int host, const std::string& address) {
    for (const CheckedHost& other : check.hosts) {
        const auto connects = [&](const Attempt& attempt) {
            return attempt.host == host && attempt.address == address && attempt.outcome == Reach::connected;
        };
        if (other.facts.stack != check.hosts[host].facts.stack &&
            std::ranges::none_of(other.attempts, connects))
            return &other;
    }
    return nullptr;
}

// inspan pins NCCL to what works, so a bad default harms only other engines; a bad setting harms all.
void judge_nccl_choice(const ConnectionCheck& check, int host, const Facts& facts, const std::string& line,
                       Report& report) {
    if (facts.networks.empty()) return;
    const Variable* setting = facts.variable("NCCL_SOCKET_IFNAME");
    std::vector<Interface> chosen =
        nccl_choice(facts.networks.front(), setting != nullptr ? setting->value : "");
    const bool has_rdma = std::ranges::none_of(
        check.hosts, [](const CheckedHost& each) { return each.facts.rdma_ports.empty(); });
    if (has_rdma && !chosen.empty()) chosen.resize(1);
    const std::string& name = check.hosts[host].name;
    for (const Interface& interface : chosen) {
        const CheckedHost* other = cut_off_from(check, host, interface.address);
        const bool was_tried = interface.address.find(':') == std::string::npos;
        if (other == nullptr || (!was_tried && doubt_about(interface.name, interface.address).empty()))
            continue;
        report.findings.push_back({"wrong-interface",
                                   setting != nullptr ? error : warning,
                                   was_tried ? certain : suspected,
                                   fmt::format("On {}, NCCL would use {} ({}), which {} cannot reach.", name,
                                               interface.name, interface.address, other->name),
                                   {interface.quote, setting != nullptr ? setting->quote : Quote{}},
                                   fmt::format("Before the launch, and before `ray start`: `{}`", line)});
    }
}

void add_host(const std::string& name, const Facts& facts, const std::optional<ModelOutline>& model,
              Report& report) {
    Report own = make_report(facts);
    price_links(own.findings, facts, model);
    for (Finding& finding : own.findings) {
        // What an interface's name only suggests, the connection check has tested.
        if (finding.id == "wrong-interface" && finding.severity != error) continue;
        finding.summary = fmt::format("On {}: {}", name, finding.summary);
        report.findings.push_back(std::move(finding));
    }
    for (const std::string& line : own.examined) report.examined.push_back(fmt::format("{}: {}", name, line));
    for (const std::string& line : own.unchecked)
        report.unchecked.push_back(fmt::format("{}: {}", name, line));
}

void examine_hosts(HostGroup& group, Range ports, const std::optional<ModelOutline>& model, Report& report) {
    const ConnectionCheck check = check_connections(group, ports);
    bool any_path = false;
    for (int host = 1; host < group.size(); ++host) {
        for (int other = 0; other < host && !any_path; ++other)
            any_path = path_between(check, other, host).has_value();
    }
    const ConnectionCheck ephemeral = any_path ? check_connections(group, ephemeral_ports) : check;
    for (int host = 1; host < group.size(); ++host) {
        for (int other = 0; other < host; ++other) judge_pair(check, ephemeral, other, host, report);
    }
    const bool spans = std::ranges::any_of(
        check.hosts, [&](const CheckedHost& host) { return host.facts.stack != check.hosts[0].facts.stack; });
    const Json snapshots = group.ask("job", [](int) { return Json("snapshot"); });
    for (int host = 0; host < group.size(); ++host) {
        const std::string& name = check.hosts[host].name;
        const std::string launch = spans ? fmt::format("inspan launch on {} hosts\n", group.size()) : "";
        const Facts facts = facts_from_text(snapshots[host].get<std::string>() + launch, name);
        add_host(name, facts, model, report);
        const std::vector<std::string> working = working_interfaces(check, host);
        if (working.empty()) continue;
        report.environment[name] = launch_line(check.hosts[host], working);
        judge_nccl_choice(check, host, facts, report.environment[name], report);
    }
    if (std::ranges::any_of(check.hosts,
                            [](const CheckedHost& host) { return !host.facts.rdma_ports.empty(); }))
        report.unchecked.emplace_back(
            "RDMA between the hosts: only TCP over IPv4 is tried; `ib_write_bw` tests RDMA");
}

}  // namespace

Report examine_cluster(const Cluster& cluster, const std::optional<ModelOutline>& model) {
    std::vector<int> all(cluster.hosts.size());
    std::iota(all.begin(), all.end(), 0);
    Report report;
    try {
        HostGroup group(cluster, all);
        examine_hosts(group, cluster.ports, model, report);
    } catch (const HostError& problem) {
        report.findings.push_back({"host-unavailable",
                                   error,
                                   certain,
                                   "A host could not be examined.",
                                   {{check_source, 0, problem.what()}},
                                   "`ssh HOST inspan --version` must work without a prompt, and print the "
                                   "same first line as here."});
        report.unchecked.emplace_back("the hosts themselves, since one of them failed");
    }
    report.findings = arranged(std::move(report.findings));
    return report;
}

}  // namespace inspan::doctor
