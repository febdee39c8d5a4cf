#include "server/api/reply.h"

namespace inspan {
namespace {

// Proxies close a stream that is silent for long, as one is during a restart or a long prompt.
constexpr double keep_alive_s = 5;

// A generation and its client. However it ends, the log hears how far it came.
class RunningReply {
public:
    RunningReply(const Exchange& exchange, CompletionRequest request, std::shared_ptr<Reply> reply)
        : is_gone_(exchange.http.is_gone),
          record_(exchange.http.record),
          reply_(std::move(reply)),
          generation_(std::move(request), exchange.table) {}

    ~RunningReply() {
        const Generation::Counts counts = generation_.counts();
        record_.tokens = {counts.prompt, counts.cached, counts.output, generation_.first_token_s()};
    }

    HttpResponse collect() {
        for (; !generation_.is_finished(); generation_.advance()) {
            if (is_gone_()) throw ApiError(400, "the client closed its connection", client_gone);
        }
        return json_response(reply_->whole(generation_));
    }

    void stream(const HttpResponse::Write& write) {
        try {
            if (!write_events(write)) record_.error = client_gone;
        } catch (const std::exception&) {
            const ApiError error = current_api_error();
            record_.error = error.code().empty() ? "failed" : error.code();
            write(reply_->failure(generation_, error));
        }
    }

private:
    static constexpr const char* client_gone = "client_gone";

    bool write_events(const HttpResponse::Write& write) {
        if (!write(reply_->opening(generation_))) return false;
        for (Stopwatch silence; !generation_.is_finished();) {
            if (is_gone_()) return false;
            const std::optional<Delta> delta = generation_.advance();
            std::string events = delta ? reply_->update(generation_, *delta) : "";
            if (events.empty() && silence.seconds() >= keep_alive_s) events = reply_->keep_alive(generation_);
            if (!events.empty()) silence = {};
            if (!write(events)) return false;
        }
        return write(reply_->closing(generation_));
    }

    std::function<bool()> is_gone_;
    RequestRecord& record_;
    std::shared_ptr<Reply> reply_;
    Generation generation_;
};

}  // namespace

HttpResponse respond(const Exchange& exchange, CompletionRequest request, std::shared_ptr<Reply> reply) {
    const bool streams = exchange.body["stream"].flag();
    const auto running = std::make_shared<RunningReply>(exchange, std::move(request), std::move(reply));
    if (!streams) return running->collect();
    return {.type = "text/event-stream", .stream = std::bind_front(&RunningReply::stream, running)};
}

HttpResponse json_response(const OrderedJson& json) {
    return {.body = dump_ordered_json(json)};
}

std::string stream_event(const OrderedJson& data, std::string_view name) {
    return (name.empty() ? "" : fmt::format("event: {}\n", name)) + "data: " + dump_ordered_json(data) +
           "\n\n";
}

}  // namespace inspan
