// Answers in the words of Anthropic's Messages API.
#pragma once

#include "server/api/reply.h"

namespace inspan {

HttpResponse post_messages(const Exchange& exchange);
HttpResponse post_count_tokens(const Exchange& exchange);
OrderedJson anthropic_error(const ApiError& error);

}  // namespace inspan
