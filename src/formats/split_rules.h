// The regular expressions by which byte-level tokenizers cut text into words, under GGUF's names for them.
#pragma once

#include <string>
#include <vector>

namespace inspan {

struct SplitRule {
    std::string name;
    std::string pattern;  // as tokenizer.json spells it
    bool ignores_merges;  // a word that is a token is taken whole, whether or not merges lead to it
    // It cuts at combining marks and knows only ASCII's capitals, or it misses `ignores_merges`.
    bool libllama_differs = false;
};

// Those that are a single expression.
const std::vector<SplitRule>& split_rules();

}  // namespace inspan
