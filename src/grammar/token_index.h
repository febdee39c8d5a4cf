// Finds all the tokens that a grammar allows next, without trying each.
#pragma once

#include "grammar/automaton.h"
#include "grammar/token_mask.h"

namespace inspan {

// Tokens with a common start are tried together, which is quick where few fit. Inside a string most do. But
// nearly all of those lie in a few slices, such as that of letters, whose characters a grammar seldom tells
// apart. It then judges a whole slice by length alone.
class TokenIndex {
public:
    explicit TokenIndex(Pieces pieces);

    const Pieces& pieces() const { return pieces_; }
    // Never one with no bytes.
    TokenMask allowed(Automaton& automaton, Automaton::Cursor cursor) const;

private:
    class Trie {
    public:
        Trie() = default;
        Trie(const Pieces& pieces, std::vector<Token> tokens);
        void add_allowed(Automaton& automaton, Automaton::Cursor cursor, TokenMask& mask) const;

    private:
        // Each is followed by its descendants.
        struct Node {
            unsigned char byte;
            uint32_t depth;
            uint32_t first_token;  // those that end here reach to the next node's first
            uint32_t end;          // of its descendants
        };

        std::vector<Token> tokens_;
        std::vector<Node> nodes_;
        size_t longest_ = 0;
    };

    struct Slice {
        Characters characters;
        std::vector<TokenMask> up_to;  // by the count of characters
        Trie trie;
    };

    Pieces pieces_;
    std::vector<Slice> slices_;
    Trie others_;
};

}  // namespace inspan
