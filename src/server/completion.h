// One request for completions while it runs: from the tokens of its choices to OpenAI's JSON.
#pragma once

#include "server/api/completion_request.h"
#include "server/http_server.h"
#include "server/request_table.h"

namespace inspan {

class Completion {
public:
    // Submits the order, or throws an ApiError. `ledger` and `pieces` must outlive this.
    Completion(CompletionRequest order, RequestTable& ledger, const Pieces& pieces, const std::string& model);
    // Cancels what is still running.
    ~Completion();
    Completion(const Completion&) = delete;
    Completion& operator=(const Completion&) = delete;

    // Call one of these, once. Both give up as soon as the client is gone.
    Json collect(const std::function<bool()>& is_gone);
    void stream(const std::function<bool()>& is_gone, const HttpResponse::Write& write);

private:
    struct Scored {
        std::vector<TokenLogit> logprobs;  // as in Choice
        size_t end;                        // of the token, in the answer's bytes
        size_t offset;                     // of its start, in characters
    };
    // Text and logprobs collect here until they are sent.
    struct Answer {
        AnswerText text;
        AnswerText::Part unsent;
        std::vector<Scored> scored;
        size_t bytes = 0;
        size_t characters = 0;
        int64_t tokens = 0;
        Finish finish = Finish::not_yet;
    };

    // Takes the next token, if one comes soon, and returns the index of its choice.
    std::optional<size_t> advance();
    void take(size_t index, Output output);
    // Each of these takes what it describes out of the answer.
    Json describe(size_t index);
    Json describe_logprobs(Answer& answer) const;
    Json chat_logprobs(std::span<const Scored> tokens) const;
    Json text_logprobs(std::span<const Scored> tokens) const;

    Json usage() const;
    Json envelope(Json choices) const;

    CompletionRequest order_;
    RequestTable& ledger_;
    const Pieces& pieces_;
    const bool wants_logprobs_;
    const std::vector<Token> stop_tokens_;
    Json header_;
    std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
    std::vector<Answer> answers_;
    RequestId first_id_ = 0;
    int64_t unfinished_ = 0;
    int64_t prompt_tokens_ = 0;
    int64_t cached_tokens_ = 0;
};

}  // namespace inspan
