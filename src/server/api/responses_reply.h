// Answers in the words of OpenAI's Responses API.
#pragma once

#include "server/api/reply.h"

namespace inspan {

HttpResponse post_responses(const Exchange& exchange);

}  // namespace inspan
