// Finds the tokens that are taken out of text before it is cut into words. The result is libllama's, whose
// own search is quadratic in what it finds.
#pragma once

#include <array>
#include <unordered_map>

#include "base/batch.h"
#include "text/marked_text.h"

namespace inspan {

struct SpecialToken {
    Token id;
    std::string_view spelling;
    bool is_control = false;   // else user-defined
    bool strips_left = false;  // takes the white space before it
    bool strips_right = false;
};

// Bytes of a text: one special token, or plain text that holds none.
struct Fragment {
    size_t begin;
    size_t end;
    Token token = -1;

    bool is_plain() const { return token < 0; }
};

class SpecialTokens {
public:
    SpecialTokens() = default;
    // In the order of their ids. The spellings must outlive this.
    explicit SpecialTokens(std::vector<SpecialToken> tokens);

    // A spelling with a literal byte stays plain, and is cut in two so that no encoder finds it again. Tokens
    // that stand for ordinary text, such as Gemma's for runs of spaces and for HTML tags, are found anywhere.
    std::vector<Fragment> partition(const MarkedText& text) const;

private:
    struct Entry : SpecialToken {
        size_t cut;       // where a literal spelling is cut; 0 if the token stands for ordinary text
        int32_t shorter;  // the longest other entry that begins this one, or -1
    };

    int32_t longest_at(std::string_view text) const;

    std::vector<Entry> entries_;  // the longest first, which is who wins where two overlap
    // A trie, whose root is node 0.
    std::array<bool, 256> is_first_byte_{};
    std::unordered_map<int64_t, int32_t> children_;  // by node * 256 + byte
    std::vector<int32_t> entry_of_node_{-1};
};

}  // namespace inspan
