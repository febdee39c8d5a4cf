#include "probe/timing.h"

namespace inspan {

double time_of(double budget_s, const std::function<void()>& job) {
    job();
    const Stopwatch elapsed;
    int64_t calls = 0;
    for (; calls == 0 || elapsed.seconds() < budget_s; ++calls) job();
    return elapsed.seconds() / static_cast<double>(calls);
}

double time_in_step(std::span<const Device> devices, double budget_s,
                    const std::function<void(size_t device, ThreadPool& thread_pool)>& job) {
    std::atomic<size_t> arrived = 0;
    Signal released;
    Stopwatch elapsed;
    double mean_s = 0;
    const auto run = [&](size_t index) {
        bind_thread(devices[index]);
        ThreadPool thread_pool(devices[index].threads, devices[index].processors);
        // The last to arrive keeps the time. Round 0 warms up.
        for (uint64_t round = 0; mean_s == 0; ++round) {
            job(index, thread_pool);
            if (++arrived < devices.size()) {
                released.wait_past(round);
                continue;
            }
            if (round == 0) elapsed = {};
            if (round > 0 && elapsed.seconds() >= budget_s)
                mean_s = elapsed.seconds() / static_cast<double>(round);
            arrived = 0;
            released.raise();
        }
    };
    std::vector<std::jthread> threads(devices.size());
    for (size_t index = 0; index < devices.size(); ++index) threads[index] = std::jthread(run, index);
    threads.clear();
    return mean_s;
}

void add_point(Curve& curve, double bytes, double seconds) {
    curve.points.push_back(
        {bytes, curve.points.empty() ? seconds : std::max(seconds, 1.001 * curve.points.back()[1])});
}

}  // namespace inspan
