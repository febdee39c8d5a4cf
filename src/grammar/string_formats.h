// The values of JSON Schema's `format` that a grammar can enforce.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace inspan {

// A pattern whose every match has that format. It is empty for a format that any string has.
std::optional<std::string> pattern_of_format(std::string_view format);

}  // namespace inspan
