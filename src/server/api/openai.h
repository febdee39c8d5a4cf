// OpenAI's chat and text completions.
#pragma once

#include "server/api/reply.h"

namespace inspan {

HttpResponse post_chat_completions(const Exchange& exchange);
HttpResponse post_completions(const Exchange& exchange);

}  // namespace inspan
