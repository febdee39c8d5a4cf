// Holds one answer to a Constraint, token by token.
#pragma once

#include <list>

#include "grammar/constraint.h"
#include "grammar/token_index.h"

namespace inspan {

class CompiledConstraint;

// What the matchers of one thread share: the vocabulary, and the latest constraints with all that has been
// learnt of them, since an agent sends the same tools on every turn. It must outlive them.
class Grammars {
public:
    explicit Grammars(Pieces pieces) : index_(std::move(pieces)) {}

    std::shared_ptr<CompiledConstraint> compile(Constraint constraint);

private:
    TokenIndex index_;
    std::list<std::shared_ptr<CompiledConstraint>> recent_;
};

// Cheap to copy. Everything throws bad_input for a grammar that is malformed or too ambiguous.
class GrammarMatcher {
public:
    // The stop tokens are allowed where the answer may end, whatever their bytes.
    GrammarMatcher(Grammars& grammars, Constraint constraint, std::vector<Token> stop_tokens);

    // Until a trigger comes, the text is free, apart from the few tokens of `barred`.
    bool is_free() const { return stacks_ == nullptr; }
    std::vector<Token> barred();
    // After that, these may come next. It throws if none may.
    TokenMask allowed();

    // Throws for a token that could not come.
    void accept(Token token);
    // Whether the grammar is complete and cannot go on.
    bool has_ended() const { return has_ended_; }

private:
    std::shared_ptr<CompiledConstraint> compiled_;
    std::vector<Token> stop_tokens_;
    std::string trigger_start_;  // the end of the free text, as far as a trigger may begin with it
    std::shared_ptr<const Automaton::Stacks> stacks_;
    PartialCharacter partial_;
    bool has_ended_ = false;
};

}  // namespace inspan
