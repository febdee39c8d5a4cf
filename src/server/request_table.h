// The requests in progress, with all their tokens so far, so that none is lost with a replica.
#pragma once

#include <mutex>
#include <variant>

#include "base/waiting.h"
#include "engine/front/replica.h"
#include "sched/dispatcher.h"
#include "server/api_error.h"

namespace inspan {

// Receives each token of a request exactly once, and then nothing; or an error in place of the rest.
using Inbox = Queue<std::variant<Output, ApiError>>;

struct Totals {
    // Upper bounds of the buckets of the time to the first token; the last bucket has none.
    static constexpr std::array first_token_bounds_s{0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0};

    int64_t in_progress = 0;
    int64_t completed = 0;
    int64_t cancelled = 0;
    int64_t failed = 0;
    int64_t refused = 0;
    int64_t resumed = 0;
    int64_t prompt_tokens = 0;
    int64_t cached_tokens = 0;
    int64_t output_tokens = 0;
    int64_t accepted_drafts = 0;
    std::array<int64_t, first_token_bounds_s.size() + 1> first_tokens{};
    double first_token_s = 0;
};

// Any thread may call anything.
class RequestTable {
public:
    // `pieces` must outlive this.
    RequestTable(int64_t max_requests, const Pieces& pieces, Drafting drafting)
        : max_requests_(max_requests), pieces_(pieces), drafting_(drafting) {}

    // Takes all or, by throwing an ApiError, none. They get consecutive ids, and the first is returned.
    RequestId submit(std::vector<Request> requests, const std::shared_ptr<Inbox>& inbox);
    // Ends a request early. One that has ended already is ignored.
    void withdraw(RequestId id, int64_t Totals::* outcome);

    // Why new requests are refused; empty if they are not.
    std::string obstacle() const;
    Totals totals() const;

    // From now on, only the requests in progress are served.
    void drain();
    void fail_all(const std::string& reason);

    // The rest is for the keepers of the replicas. A replica must live until it has been reported lost.
    void expect_replicas(int count);
    void set_ready(int index, Replica& replica, int64_t context, int64_t cached_cells);
    // Returns what a draft model must be asked.
    std::vector<Request> deliver(std::vector<Output> outputs);
    void set_lost(int index, const std::string& reason);
    void set_down(int index, const std::string& reason);

private:
    struct Entry {
        Request request;  // what is left of it; the dispatcher has the tokens
        std::shared_ptr<Inbox> inbox;
        int64_t prompt_tokens = 0;
        bool started = false;
        Stopwatch age;
    };
    struct Link {
        Replica* replica = nullptr;
        int64_t context = 0;
        bool has_pieces = false;
    };

    std::string find_obstacle() const;
    void dispatch();
    void count_first_token(const Entry& entry, const Output& output);
    int remove(RequestId id, int64_t Totals::* outcome);
    void fail(RequestId id, int status, const std::string& reason);

    const int64_t max_requests_;
    const Pieces& pieces_;
    const Drafting drafting_;
    mutable std::mutex mutex_;
    Dispatcher dispatcher_{0};
    std::vector<Link> links_;
    std::map<RequestId, Entry> entries_;
    RequestId last_id_ = 0;
    Totals totals_;
    std::string outage_ = "the model is loading";  // empty while any replica is up or expected back
    bool draining_ = false;
};

}  // namespace inspan
