// Reads GBNF before libllama does, which hangs or overflows its stack on some grammars, and prints its
// errors instead of returning them.
#pragma once

#include <cstddef>
#include <string_view>

namespace inspan {

constexpr size_t max_grammar_bytes = 4 << 20;
// The most ways in which a text may be going on at once. libllama's time grows with their square.
constexpr size_t max_grammar_ways = 2048;

// Throws bad_input, beginning with `origin`, for a grammar that is malformed, left-recursive or too large.
// Returns how deeply rules may nest in a text, for one character to take a bounded time.
size_t check_gbnf(std::string_view grammar, std::string_view origin);

}  // namespace inspan
