// The queues between the ranks of a replica. Messages from one rank to another keep their order.
#pragma once

#include "base/range.h"
#include "comm/network.h"

namespace inspan {

class Mailboxes {
public:
    // Two exchanges can be under way at once if each has a lane of its own.
    static constexpr int lanes = 2;

    explicit Mailboxes(int ranks) : Mailboxes(std::vector<int>(ranks), nullptr) {}
    // `hosts` has each rank's, in rising order. With no network, all ranks are in this process even so.
    Mailboxes(std::vector<int> hosts, Network* network);

    int host_of(int rank) const { return hosts_[rank]; }
    bool spans_hosts(Range ranks) const { return hosts_[ranks.begin] != hosts_[ranks.end - 1]; }
    bool is_local(int rank) const { return network_ == nullptr || hosts_[rank] == network_->host(); }

    void send(int from, int to, int lane, Message message);
    Message receive(int from, int to, int lane);
    bool has_message(int from, int to, int lane);

private:
    Queue<Message>& local_queue(int from, int to, int lane);
    Channel channel(int from, int to, int lane) const;

    std::vector<int> hosts_;
    Network* network_;
    int first_local_ = 0;
    int locals_ = 0;
    int most_on_a_host_ = 0;
    std::deque<Queue<Message>> queues_;
};

}  // namespace inspan
