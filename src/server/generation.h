// One request for completions while it runs: from the tokens of its choices to what a client may see.
#pragma once

#include "server/answer_builder.h"
#include "server/completion_request.h"
#include "server/request_table.h"

namespace inspan {

class Generation {
public:
    struct Counts {
        int64_t prompt = 0;
        int64_t cached = 0;  // of the prompt
        int64_t output = 0;
        int64_t reasoning = 0;  // of the output
    };

    // Submits the request, or throws an ApiError. `table` must outlive this.
    Generation(CompletionRequest request, RequestTable& table);
    // Cancels what is still running.
    ~Generation();
    Generation(const Generation&) = delete;
    Generation& operator=(const Generation&) = delete;

    size_t choices() const { return builders_.size(); }
    const Answer& answer(size_t choice = 0) const { return builders_[choice].answer(); }
    bool is_finished() const { return unfinished_ == 0; }
    Counts counts() const;
    // From the submission; empty until there is one.
    std::optional<double> first_token_s() const { return first_token_s_; }

    // Takes the next token, if one comes soon. Returns something if its choice now has more to show, or has
    // ended. Throws the ApiError of a request that has failed.
    std::optional<Delta> advance();

private:
    RequestTable& table_;
    const int64_t copies_;
    std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
    std::vector<AnswerBuilder> builders_;
    RequestId first_id_ = 0;
    int64_t unfinished_ = 0;
    int64_t prompt_tokens_ = 0;
    int64_t cached_tokens_ = 0;
    Stopwatch age_;
    std::optional<double> first_token_s_;
};

}  // namespace inspan
