// Asks libllama's grammar engine about whole texts.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace inspan::test {

// All throw if the grammar is malformed.
bool grammar_accepts(const std::string& grammar, std::string_view text);
// How many bytes from the start of the text fit, to see where it fails.
size_t grammar_fitting_bytes(const std::string& grammar, std::string_view text);
// A text that it accepts, unless none turns up within that many bytes. Closing marks are favoured.
std::optional<std::string> random_text_of(const std::string& grammar, uint64_t seed,
                                          size_t most_bytes = 2000);

}  // namespace inspan::test
