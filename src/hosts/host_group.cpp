#include "hosts/host_group.h"

#include <cmath>

#include "base/interrupt.h"

namespace inspan {

HostGroup::HostGroup(const Cluster& cluster, const std::vector<int>& hosts) : answers_(hosts.size()) {
    for (const int host : hosts) {
        const auto deliver = [this, index = size()](Json message) {
            letters_.push({index, std::move(message)});
        };
        cluster.hosts.empty() ? members_.emplace_back(deliver)
                              : members_.emplace_back(cluster, host, deliver);
    }
    if (!cluster.hosts.empty()) await("greeted", INFINITY);
}

// All hosts wind up at once, rather than each while its member waits for it.
HostGroup::~HostGroup() {
    for (Member& member : members_) member.hang_up();
}

Bytes HostGroup::progress() const {
    Bytes total = 0;
    for (const Member& member : members_) total += member.progress();
    return total;
}

void HostGroup::send(int member, std::string_view type, Json body) {
    members_[member].connection().send(make_message(type, std::move(body)));
}

// A host that has lost another may be the first to say so, and the other's own news is the better.
void HostGroup::fail(Letter letter) {
    const auto is_hearsay = [](const Letter& error) { return error.message.at("body").contains("lost"); };
    for (const Stopwatch waited; is_hearsay(letter) && waited.seconds() < 0.7;) {
        std::optional<Letter> next = letters_.pop(0.1, Waiting::sleep);
        if (next && next->message.at("type") == "error" && !is_hearsay(*next)) letter = std::move(*next);
    }
    const Json& body = letter.message.at("body");
    const std::string& name = members_[letter.member].name();
    const std::string text = body.at("message");
    // Of two hosts that lose each other, the first has the model and usually the front process.
    const int lost = body.value("lost", 0);
    failure_ = std::make_exception_ptr(HostError(name.empty() ? text : fmt::format("host {}: {}", name, text),
                                                 lost > 0 ? lost : letter.member, body));
    std::rethrow_exception(failure_);
}

std::optional<Json> HostGroup::receive(double timeout_s) {
    if (failure_) std::rethrow_exception(failure_);
    while (std::optional<Letter> letter = letters_.pop(timeout_s, Waiting::sleep)) {
        const std::string type = letter->message.at("type");
        if (type == "error") fail(std::move(*letter));
        if (!letter->message.contains("each")) return std::move(letter->message);
        answers_[letter->member].push_back(std::move(letter->message.at("body")));
        if (std::ranges::any_of(answers_, &std::deque<Json>::empty)) continue;
        Json bodies = Json::array();
        for (std::deque<Json>& answers : answers_) {
            bodies.push_back(std::move(answers.front()));
            answers.pop_front();
        }
        return make_message(type, std::move(bodies));
    }
    return std::nullopt;
}

std::optional<Json> HostGroup::await(std::string_view type, double limit_s,
                                     const std::function<void(Json)>& on_wait) {
    for (const Stopwatch waited; waited.seconds() < limit_s;) {
        check_interrupt();
        std::optional<Json> message = receive(0.1);
        if (message && message->at("type") == type) return std::move(message->at("body"));
        if (on_wait) on_wait(std::move(message).value_or(nullptr));
    }
    return std::nullopt;
}

// No limit is needed: an agent that is stuck falls silent, and a worker watches its own progress.
Json HostGroup::ask(std::string_view type, const std::function<Json(int member)>& body_for) {
    for (int index = 0; index < size(); ++index) send(index, type, body_for(index));
    return *await(type, INFINITY);
}

}  // namespace inspan
