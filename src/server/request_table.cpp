#include "server/request_table.h"

namespace inspan {

std::string RequestTable::find_obstacle() const {
    return draining_ ? "the server is shutting down" : outage_;
}

std::string RequestTable::obstacle() const {
    const std::scoped_lock lock(mutex_);
    return find_obstacle();
}

Totals RequestTable::totals() const {
    const std::scoped_lock lock(mutex_);
    Totals totals = totals_;
    totals.in_progress = std::ssize(entries_);
    return totals;
}

RequestId RequestTable::submit(std::vector<Request> requests, const std::shared_ptr<Inbox>& inbox) {
    const std::scoped_lock lock(mutex_);
    const std::string obstacle = find_obstacle();
    if (!obstacle.empty() || std::ssize(entries_) + std::ssize(requests) > max_requests_) {
        totals_.refused += std::ssize(requests);
        if (!obstacle.empty()) throw ApiError(503, obstacle, "unavailable");
        throw ApiError(429,
                       fmt::format("the server is at its limit of {} requests in progress", max_requests_),
                       "queue_full");
    }
    const RequestId first = last_id_ + 1;
    for (Request& request : requests) {
        request.id = ++last_id_;
        request.drafting = drafting_;
        const int64_t prompt_tokens = std::ssize(request.prompt);
        dispatcher_.add(request.id, std::exchange(request.prompt, {}));
        entries_.emplace(last_id_, Entry{std::move(request), inbox, prompt_tokens});
    }
    dispatch();
    return first;
}

void RequestTable::dispatch() {
    const int64_t failed = totals_.failed;
    for (const auto& [id, index] : dispatcher_.assign()) {
        Entry& entry = entries_.at(id);
        Link& link = links_[index];
        // A replica that has lost a device may have less context than the request was promised.
        const int64_t room = link.context - std::ssize(dispatcher_.history(id));
        if (room < std::min<int64_t>(entry.request.max_tokens, 1)) {
            fail(id, 503,
                 fmt::format("a device was lost, and the context is now only {} tokens", link.context));
            continue;
        }
        entry.request.max_tokens = std::min(entry.request.max_tokens, room);
        if (!entry.request.sampling.constraint.grammar.empty() && !std::exchange(link.has_pieces, true))
            link.replica->tell("pieces", pieces_);
        if (std::exchange(entry.started, true)) ++totals_.resumed;
        Request request = entry.request;
        request.prompt = dispatcher_.history(id);
        link.replica->tell("start", request);
    }
    if (totals_.failed > failed) dispatch();
}

int RequestTable::remove(RequestId id, int64_t Totals::* outcome) {
    ++(totals_.*outcome);
    entries_.erase(id);
    return dispatcher_.remove(id);
}

void RequestTable::withdraw(RequestId id, int64_t Totals::* outcome) {
    const std::scoped_lock lock(mutex_);
    if (!entries_.contains(id)) return;
    if (const int index = remove(id, outcome); index >= 0) links_[index].replica->cancel(id);
    dispatch();
}

void RequestTable::fail(RequestId id, int status, const std::string& reason) {
    const char* code = status == 400 ? "grammar_failed" : status == 503 ? "unavailable" : "worker_lost";
    entries_.at(id).inbox->push(ApiError(status, reason, code));
    if (const int index = remove(id, &Totals::failed); index >= 0) links_[index].replica->cancel(id);
}

void RequestTable::drain() {
    const std::scoped_lock lock(mutex_);
    draining_ = true;
}

void RequestTable::fail_all(const std::string& reason) {
    const std::scoped_lock lock(mutex_);
    while (!entries_.empty()) fail(entries_.begin()->first, 503, reason);
}

void RequestTable::expect_replicas(int count) {
    const std::scoped_lock lock(mutex_);
    dispatcher_ = Dispatcher(count);
    links_.resize(count);
}

void RequestTable::set_ready(int index, Replica& replica, int64_t context, int64_t cached_cells) {
    const std::scoped_lock lock(mutex_);
    links_[index] = {&replica, context};
    outage_.clear();
    dispatcher_.set_ready(index, cached_cells);
    dispatch();
}

void RequestTable::count_first_token(const Entry& entry, const Output& output) {
    const double seconds = entry.age.seconds();
    const auto& bounds = Totals::first_token_bounds_s;
    ++totals_.first_tokens[std::ranges::lower_bound(bounds, seconds) - bounds.begin()];
    totals_.first_token_s += seconds;
    totals_.prompt_tokens += entry.prompt_tokens;
    totals_.cached_tokens += output.cached;
}

std::vector<Request> RequestTable::deliver(std::vector<Output> outputs) {
    std::vector<Request> drafts;
    const std::scoped_lock lock(mutex_);
    for (Output& output : outputs) {
        const auto found = entries_.find(output.request);
        if (found == entries_.end()) continue;
        if (!output.error.empty()) {
            fail(output.request, 400, output.error);
            continue;
        }
        Entry& entry = found->second;
        const std::shared_ptr<Inbox> inbox = entry.inbox;
        if (entry.request.generated++ == 0) count_first_token(entry, output);
        if (output.token != no_token) {
            --entry.request.max_tokens;
            ++totals_.output_tokens;
            dispatcher_.advance(output.request, output.token);
        }
        if (output.drafted) ++totals_.accepted_drafts;
        if (output.wanted_drafts > 0) {
            drafts.push_back(entry.request);
            drafts.back().prompt = dispatcher_.history(output.request);
            drafts.back().max_tokens = output.wanted_drafts;
        }
        if (output.finish != Finish::not_yet) remove(output.request, &Totals::completed);
        inbox->push(std::move(output));
    }
    dispatch();
    return drafts;
}

void RequestTable::set_lost(int index, const std::string& reason) {
    const std::scoped_lock lock(mutex_);
    links_[index] = {};
    for (const RequestId culprit : dispatcher_.set_lost(index))
        fail(culprit, 500, "this request brought its worker down again and again: " + reason);
    dispatch();
}

void RequestTable::set_down(int index, const std::string& reason) {
    const std::scoped_lock lock(mutex_);
    dispatcher_.set_down(index);
    for (int other = 0; other < std::ssize(links_); ++other) {
        if (dispatcher_.state(other) != Dispatcher::State::down) return dispatch();
    }
    outage_ = reason;
    while (!entries_.empty()) fail(entries_.begin()->first, 503, reason);
}

}  // namespace inspan
