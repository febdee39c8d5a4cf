// Builds one choice's answer from its tokens, as they come.
#pragma once

#include <deque>

#include "chat/answer/answer_parser.h"
#include "engine/requests.h"
#include "server/answer.h"

namespace inspan {

class AnswerBuilder {
public:
    // `pieces` must outlive this.
    AnswerBuilder(const Request& request, AnswerParser parser, const Pieces& pieces);

    // Until the answer has its ending.
    Delta add(Output output);

    const Answer& answer() const { return answer_; }
    int64_t tokens() const { return tokens_; }
    int64_t reasoning_tokens() const { return reasoning_tokens_; }

private:
    struct Unreleased {
        ScoredToken token;
        Range bytes;  // among those of all the pieces
    };

    void take(AnswerEvent event, Delta& delta);
    void begin_part(AnswerPart part, Delta& delta);
    void end_part(Delta& delta);
    void extend_part(std::string text, Delta& delta);
    void release_scores(Delta& delta);
    void close_content(Delta& delta);
    void report_oldest(Delta& delta);
    Ending ending(Finish finish) const;

    AnswerParser parser_;
    const Pieces& pieces_;
    std::vector<Token> stop_tokens_;
    bool scores_end_;
    Answer answer_;
    bool is_part_open_ = false;
    std::deque<Unreleased> unreleased_;
    Range content_{0, 0};  // the latest unbroken stretch of it, in bytes
    int64_t bytes_ = 0;
    size_t characters_ = 0;
    int64_t tokens_ = 0;
    int64_t shown_tokens_ = 0;  // up to the latest event
    int64_t reasoning_tokens_ = 0;
};

}  // namespace inspan
