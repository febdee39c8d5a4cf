// Reads and checks the body of a request for completions.
#pragma once

#include "engine/requests.h"
#include "server/prompter.h"
#include "text/answer_text.h"

namespace inspan {

enum class Api { chat, text };

struct CompletionRequest {
    Api api = Api::chat;
    std::vector<Request> requests;    // one for each choice
    std::vector<std::string> echoes;  // for each choice, the text that its answer starts with
    int64_t copies = 1;               // choices for each prompt
    std::vector<std::string> stops;
    Reasoning reasoning = Reasoning::ignored;
    bool stream = false;
    bool include_usage = false;

    bool wants_logprobs() const { return requests[0].sampling.logprobs >= 0; }
};

// Throws an ApiError that names the field at fault.
CompletionRequest read_completion_request(Api api, const Json& body, const Prompter& prompter);

}  // namespace inspan
