// The hosts of one launch as the front process sees them: one stream of messages, and one first failure.
#pragma once

#include <deque>

#include "base/waiting.h"
#include "hosts/member.h"

namespace inspan {

class HostError : public Error {
public:
    HostError(const std::string& message, int member, Json details)
        : Error(details.at("code").get<ExitCode>(), message),
          member_(member),
          details_(std::make_shared<Json>(std::move(details))) {}

    // The one at fault.
    int member() const { return member_; }
    // The body of its "error" message.
    const Json& details() const { return *details_; }

private:
    int member_;
    std::shared_ptr<Json> details_;
};

// Any thread may send; the other calls are for one at a time. They throw HostError once a member has failed.
class HostGroup {
public:
    // Starts an agent on each of these hosts and waits until all greet. With a cluster of no hosts, it starts
    // a worker on this machine.
    HostGroup(const Cluster& cluster, const std::vector<int>& hosts);
    ~HostGroup();

    int size() const { return static_cast<int>(members_.size()); }
    Member& member(int index) { return members_[index]; }
    Bytes progress() const;

    void send(int member, std::string_view type, Json body = nullptr);
    // Answers come as one message, whose body lists those of all members.
    std::optional<Json> receive(double timeout_s);

    // Sends each member its body, and returns their answers. Throws if the user interrupts.
    Json ask(std::string_view type, const std::function<Json(int member)>& body_for);
    // Empty after `limit_s`. Other messages go to `on_wait`, which gets null when there was none for a while.
    std::optional<Json> await(std::string_view type, double limit_s,
                              const std::function<void(Json)>& on_wait = {});

private:
    struct Letter {
        int member;
        Json message;
    };

    [[noreturn]] void fail(Letter letter);

    Queue<Letter> letters_;
    std::deque<Member> members_;
    std::vector<std::deque<Json>> answers_;
    std::exception_ptr failure_;
};

}  // namespace inspan
