// Reads a request of OpenAI's Responses API.
#pragma once

#include "server/api/common_fields.h"
#include "server/api/responses_tools.h"

namespace inspan {

struct ResponsesRequest {
    ChatRequest chat;
    ResponsesTools tools;
};

ResponsesRequest read_responses_request(const Field& body, const Prompter& prompter);

}  // namespace inspan
