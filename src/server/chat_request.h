// A request for a chat's next message, as every dialect of the API is translated to it.
#pragma once

#include "chat/answer/answer_rules.h"
#include "text/sampler.h"

namespace inspan {

// How the answers to a prompt are drawn, and where they end.
struct Decoding {
    Sampling sampling;
    int64_t max_tokens = INT32_MAX;
    int64_t choices = 1;
    bool ignores_end = false;
    std::vector<Token> stop_tokens;  // beside the model's own
};

struct ChatRequest : Decoding {
    Conversation conversation;  // its tools are what the model is shown
    AnswerRules rules;
};

}  // namespace inspan
