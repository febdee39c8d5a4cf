// Builds grammars in llama.cpp's GBNF.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace inspan {

// An expression that matches exactly this text.
std::string gbnf_literal(std::string_view text);

class Gbnf {
public:
    // Adds a rule, and returns its name, which is made from `hint`. Equal bodies share a rule.
    std::string rule(std::string_view hint, const std::string& body);
    // For rules that refer to themselves: a new name, whose body must be given to define().
    std::string declare(std::string_view hint);
    void define(const std::string& name, const std::string& body);

    // An expression for any text that ends with `end`, and holds it nowhere else.
    std::string text_through(std::string_view end);

    // The whole grammar, with this expression as its root.
    std::string finish(std::string_view root) const;

private:
    std::string text_;
    std::map<std::string, std::string> names_;  // by body
    int declared_ = 0;
};

}  // namespace inspan
