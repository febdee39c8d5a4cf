// Ordered messages between the workers of one launch, over MPI. Sending never blocks.
#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "base/units.h"
#include "base/waiting.h"

namespace inspan {

using Message = std::vector<std::byte>;

// MPI's tags. Those from `ranks` on are for Mailboxes.
enum class Channel { heartbeat, handshake, probe, weights, step, result, ranks };

// MPI cannot be started twice, nor stopped while a peer is lost, so a process has one Network and never
// destroys it. Any thread may use it.
class Network {
public:
    // Must end the process. `host` is -1 if MPI does not say which.
    using Lost = std::function<void(int host, const std::string& how)>;

    // Waits for all hosts, with no deadline of its own.
    explicit Network(Lost lost);
    ~Network();

    int host() const { return host_; }
    int hosts() const { return hosts_; }

    void send(int to, Channel channel, Message message);
    // Each has one reader.
    Queue<Message>& inbox(int from, Channel channel);
    Message receive(int from, Channel channel) { return wait(inbox(from, channel)); }

    // MPI moves nothing unless it is called.
    void poll();

    // Keeps polling: without pause at first, and then at intervals that add half a percent to the wait.
    template <class Item>
    Item wait(Queue<Item>& queue) {
        for (const Stopwatch waited;; poll()) {
            const double waited_s = waited.seconds();
            std::optional<Item> item =
                waited_s < 0.03 ? queue.try_pop() : queue.pop(std::min(waited_s / 200, 0.02), Waiting::sleep);
            if (item) return std::move(*item);
            std::this_thread::yield();
        }
    }

    // Heartbeats carry a count of each host's progress. This sets ours, and returns the sum of all.
    int64_t exchange_beats(int64_t own);

private:
    struct State;

    void keep_going();

    std::unique_ptr<State> state_;
    int host_ = 0;
    int hosts_ = 0;
};

}  // namespace inspan
