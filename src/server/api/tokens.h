// Tokens as clients see them: their texts, and /tokenize and /detokenize.
#pragma once

#include "server/api/reply.h"

namespace inspan {

// Its piece or, for a control token, its spelling.
std::string spelt_token(Token token, const Prompter& prompter);
// OpenAI's spelling of a piece, in which parts of different characters stay apart.
std::string token_text(const std::string& piece);

// Both take the fields of vLLM and those of llama.cpp.
HttpResponse post_tokenize(const Exchange& exchange);
HttpResponse post_detokenize(const Exchange& exchange);

}  // namespace inspan
