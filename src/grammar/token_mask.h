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

    static TokenMask none_of(size_t tokens) { return {std::vector<uint64_t>(tokens / 64 + 1)}; }

    bool has(Token token) const {
        const auto index = static_cast<size_t>(token);
        return index / 64 < words.size() && (words[index / 64] >> index % 64 & 1) != 0;
    }
    void add(Token token) { words[token / 64] |= uint64_t{1} << token % 64; }
    void add(const TokenMask& other) {
        for (size_t i = 0; i < words.size(); ++i) words[i] |= other.words[i];
    }
    void remove(Token token) { words[token / 64] &= ~(uint64_t{1} << token % 64); }
};

}  // namespace inspan
