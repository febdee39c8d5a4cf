// Reads a request of Anthropic's Messages API.
#pragma once

#include "server/api/common_fields.h"

namespace inspan {

ChatRequest read_anthropic_request(const Field& body, const Prompter& prompter);

}  // namespace inspan
