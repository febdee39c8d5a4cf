// Reads the regular expressions of JSON Schema, which are JavaScript's.
#pragma once

#include "grammar/language.h"

namespace inspan {

// The texts in which the pattern is found. Throws Inexpressible, with the reason, for a malformed pattern,
// and for back references, look-behind, word boundaries and Unicode properties.
Language read_pattern(Languages& languages, std::string_view pattern);

}  // namespace inspan
