// Asks libllama's grammar engine about whole texts.
#pragma once

#include <string>
#include <string_view>

namespace inspan::test {

// Both throw if the grammar is malformed.
bool grammar_accepts(const std::string& grammar, std::string_view text);
// How many bytes from the start of the text fit, to see where it fails.
size_t grammar_fitting_bytes(const std::string& grammar, std::string_view text);

}  // namespace inspan::test
