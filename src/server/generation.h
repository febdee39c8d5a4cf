// One request for completions while it runs: from the tokens of its choices to the text that a client may
// see.
#pragma once

#include "server/api/completion_request.h"
#include "server/request_table.h"

namespace inspan {

class Generation {
public:
    struct Scored {
        std::vector<TokenLogit> logprobs;  // as in Choice
        size_t end;                        // of the token, in the answer's bytes
        size_t offset;                     // of its start, in characters
    };
    // What a choice has gained since it was last asked.
    struct Delta {
        AnswerText::Part text;
        std::vector<Scored> scored;
        Finish finish = Finish::not_yet;
    };
    struct Counts {
        int64_t prompt = 0;
        int64_t cached = 0;  // of the prompt
        int64_t output = 0;
    };

    // Submits the request, or throws an ApiError. `table` and `pieces` must outlive this.
    Generation(CompletionRequest request, RequestTable& table, const Pieces& pieces);
    // Cancels what is still running.
    ~Generation();
    Generation(const Generation&) = delete;
    Generation& operator=(const Generation&) = delete;

    size_t choices() const { return answers_.size(); }
    bool is_finished() const { return unfinished_ == 0; }
    const Counts& counts() const { return counts_; }

    // Takes the next token, if one comes soon. Returns the index of its choice, if that now has text to show
    // or has ended. Throws the ApiError of a request that has failed.
    std::optional<size_t> advance();
    Delta take_delta(size_t index);

private:
    struct Answer {
        AnswerText text;
        Delta unsent;
        size_t bytes = 0;
        size_t characters = 0;
        int64_t tokens = 0;
    };

    void take(size_t index, Output output);

    RequestTable& table_;
    const Pieces& pieces_;
    const int64_t copies_;
    const bool wants_logprobs_;
    const std::vector<Token> stop_tokens_;
    std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
    std::vector<Answer> answers_;
    RequestId first_id_ = 0;
    int64_t unfinished_ = 0;
    Counts counts_;
};

}  // namespace inspan
