// Builds grammars in llama.cpp's GBNF.
#pragma once

#include <functional>
#include <span>
#include <unordered_map>

#include "grammar/language.h"

namespace inspan {

// An expression that matches exactly this text.
std::string gbnf_literal(std::string_view text);
// One that matches any of these characters.
std::string gbnf_class(const Characters& characters);

// Its functions throw bad_input once the grammar is too large. An empty expression stands for "nothing fits".
class Gbnf {
public:
    using Sequence = std::vector<std::string>;  // of expressions
    using Speller = std::function<std::string(const Characters&)>;

    // Adds a rule, and returns its name, which is made from `hint`. Equal bodies share a rule.
    std::string rule(std::string_view hint, const std::string& body);
    // For rules that refer to themselves: a new name, whose body must be given to define().
    std::string declare(std::string_view hint);
    void define(const std::string& name, const std::string& body);
    // Calls `make` only the first time that it sees this key.
    std::string once(const std::string& key, const std::function<std::string()>& make);

    // These two read a start that several options share only once, so the options cost no time.
    std::string one_of(std::vector<Sequence> options);
    std::string one_of_texts(std::span<const std::string> texts);
    // For any counts, though libllama takes only small ones. `item` must not match an empty text.
    std::string repeat(const std::string& item, int64_t least, int64_t most);
    // The texts of an automaton, with each character as `spell` writes it.
    std::string texts_of(const Dfa& automaton, const Speller& spell = gbnf_class);
    // An expression for any text that ends with `end`, and holds it nowhere else.
    std::string text_through(std::string_view end);

    // The whole grammar, with this expression as its root.
    std::string finish(std::string_view root) const;

    // For all the Languages that go into this grammar.
    int64_t& effort_left() { return effort_left_; }
    // Counts other work, such as following references, and throws bad_input when there has been too much.
    void count_steps(size_t steps);

private:
    std::string exactly(const std::string& item, int64_t count);
    std::string up_to(const std::string& item, int64_t count);
    std::string factor(std::span<const Sequence> options, size_t start, int depth);

    std::string text_;
    std::unordered_map<std::string, std::string> names_;  // by body
    std::unordered_map<std::string, std::string> made_;   // by key
    int declared_ = 0;
    int64_t effort_left_ = 8'000'000;
    size_t steps_ = 0;
};

}  // namespace inspan
