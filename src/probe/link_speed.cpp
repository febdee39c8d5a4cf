#include "probe/link_speed.h"

#include "base/error.h"
#include "base/hash.h"
#include "comm/endpoint.h"
#include "probe/timing.h"

namespace inspan {
namespace {

constexpr std::array<Bytes, 4> sizes{kibibyte, 16 * kibibyte, 256 * kibibyte, 4 * mebibyte};

double median(std::vector<double>& values) {
    std::ranges::sort(values);
    return values[(values.size() - 1) / 2];
}

float pattern(size_t index, size_t seed) {
    return static_cast<float>(mix_bits(index + (seed << 32)) >> 40);
}

// The median of as many as a usual link makes within the budget. Their number does not depend on the clock,
// so that the emulator's counts of a run repeat.
double time_of_copy(double budget_s, Bytes size, const GpuJobs::Job& copy) {
    constexpr double usual_rate = 1e10;
    std::vector<double> seconds(
        static_cast<size_t>(std::clamp(budget_s * usual_rate / static_cast<double>(size), 3.0, 31.0)));
    copy();
    for (double& each : seconds) {
        const Stopwatch elapsed;
        copy();
        each = elapsed.seconds();
    }
    return median(seconds);
}

}  // namespace

void fill_pattern(std::span<float> values, size_t seed) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = pattern(i, seed);
}

void check_pattern(std::span<const float> values, size_t seed, const std::string& device) {
    for (size_t i = 0; i < values.size(); ++i) {
        if (values[i] == pattern(i, seed)) continue;
        throw failure(
            "the link of {} corrupted a copy of {} at byte {}. Check its riser or cable, and the IOMMU "
            "settings",
            device, format_bytes(values.size_bytes()), 4 * i);
    }
}

Link measure_gpu_link(GpuJobs& gpu, const std::string& name, double budget_s) {
    const std::span<float> pinned = gpu.pinned(sizes.back());
    Link link{.name = "its link to the host", .measured = true};
    for (const Bytes size : sizes) {
        const std::span<float> values = pinned.first(size / 4);
        fill_pattern(values, size);
        add_point(link.down, size, time_of_copy(budget_s, size, [&] { gpu.upload(size); }));
        std::ranges::fill(values, -1.0F);
        add_point(link.up, size, time_of_copy(budget_s, size, [&] { gpu.download(size); }));
        check_pattern(values, size, name);
    }
    return link;
}

// The first device still holds the last pattern.
Link measure_peer_link(GpuJobs& from, GpuJobs& to, double budget_s) {
    const std::span<float> arrived = to.pinned(sizes.back());
    std::ranges::fill(arrived, -1.0F);
    to.upload(sizes.back());
    Link link{.name = "peer-to-peer", .measured = true, .peer_to_peer = true};
    for (const Bytes size : sizes) {
        const GpuJobs::Job copy = from.copy_to(to, size);
        if (!copy) return {};
        add_point(link.up, size, time_of_copy(budget_s, size, copy));
    }
    link.down = link.up;
    to.download(sizes.back());
    for (size_t i = 0; i < arrived.size(); ++i) {
        if (arrived[i] != pattern(i, sizes.back())) return {};
    }
    return link;
}

// The devices form a ring, and all send to the next at once.
std::vector<Link> measure_cpu_links(std::span<const Device> devices, double budget_s) {
    struct Port {
        std::vector<float> outgoing, incoming;
        std::vector<double> send_s, receive_s;
    };
    const int count = static_cast<int>(devices.size());
    std::vector<Link> links(count, {.name = "shared memory", .measured = true});
    Mailboxes mailboxes(count);
    for (const Bytes size : sizes) {
        if (count == 0 || size * count > 64 * mebibyte) break;
        std::vector<Port> ports(count, {std::vector<float>(size / 4), std::vector<float>(size / 4)});
        for (int i = 0; i < count; ++i) fill_pattern(ports[i].outgoing, i);
        time_in_step(devices, budget_s, [&](size_t index, ThreadPool&) {
            const int rank = static_cast<int>(index);
            Endpoint endpoint(mailboxes, rank);
            Stopwatch elapsed;
            endpoint.send_values((rank + 1) % count, Wire::f32, ports[rank].outgoing);
            ports[rank].send_s.push_back(std::exchange(elapsed, {}).seconds());
            endpoint.receive_values((rank + count - 1) % count, Wire::f32, ports[rank].incoming);
            ports[rank].receive_s.push_back(elapsed.seconds());
        });
        for (int i = 0; i < count; ++i) {
            check_pattern(ports[i].incoming, (i + count - 1) % count, devices[i].name);
            add_point(links[i].up, size, median(ports[i].send_s));
            add_point(links[i].down, size, median(ports[i].receive_s));
        }
    }
    return links;
}

}  // namespace inspan
