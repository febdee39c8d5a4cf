// Cuts a template into tokens, with whitespace handled as transformers sets Jinja up:
// trim_blocks and lstrip_blocks.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace inspan::jinja {

struct Lexeme {
    enum class Kind { text, open_output, open_statement, close, name, number, string, symbol, end };
    Kind kind;
    std::string text;
    int line;
};

// The last lexeme is always `end`.
std::vector<Lexeme> lex(std::string_view source);

}  // namespace inspan::jinja
