// The bytes of a vocabulary's tokens, and sets of tokens.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/batch.h"

namespace inspan {

// The bytes of each token. Control tokens have none, unless they mark off reasoning or calls.
using Pieces = std::vector<std::string>;

struct TokenMask {
    std::vector<uint64_t> words;  // a bit for each token

    bool has(Token token) const {
        const auto index = static_cast<size_t>(token);
        return index / 64 < words.size() && (words[index / 64] >> index % 64 & 1) != 0;
    }
    void add(Token token) { words[token / 64] |= uint64_t{1} << token % 64; }
    void remove(Token token) { words[token / 64] &= ~(uint64_t{1} << token % 64); }
};

}  // namespace inspan
