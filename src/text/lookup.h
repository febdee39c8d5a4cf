// Drafts how a text goes on from how it went on before.
#pragma once

#include <span>

#include "base/batch.h"

namespace inspan {

// Up to `most` of the tokens that followed the longest, and then the latest, earlier copy of the end of
// `history`. A short copy says little, so it gives no more tokens than it has.
std::vector<Token> look_up(std::span<const Token> history, int64_t most);

}  // namespace inspan
