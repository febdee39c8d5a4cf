// Byte-level BPE, for the rules that libllama follows only roughly.
#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <unordered_map>

#include "base/batch.h"
#include "formats/split_rules.h"

namespace re2 {
class RE2;
}

namespace inspan {

class BytePairEncoder {
public:
    // The spellings of `tokens` must outlive it. Each merge is "left right".
    BytePairEncoder(const SplitRule& rule, std::span<const std::string_view> tokens,
                    std::span<const std::string> merges);
    ~BytePairEncoder();

    // It looks for no special tokens.
    void encode(std::string_view text, std::vector<Token>& tokens) const;

private:
    struct Merge {
        int32_t rank;
        Token result;
    };

    Token find(std::string_view spelling) const;
    size_t word_size(std::string_view text) const;
    void encode_word(std::string_view word, std::vector<Token>& tokens) const;
    void merge(std::vector<Token>& symbols) const;

    bool ignores_merges_;
    std::unique_ptr<re2::RE2> word_;
    std::unordered_map<std::string_view, Token> ids_;
    std::unordered_map<uint64_t, Merge> merges_;  // by the two tokens
};

}  // namespace inspan
