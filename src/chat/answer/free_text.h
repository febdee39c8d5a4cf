// Grammar rules for any text up to the first of several markers.
#pragma once

#include <optional>
#include <span>

#include "grammar/gbnf.h"

namespace inspan {

struct TextExit {
    std::string marker;
    std::optional<std::string> then;  // an expression for what follows it; without one it may not be written
};

enum class TextEnd {
    at_exit,
    anywhere,
    // Also, a marker counts only if nothing but white space comes before it.
    anywhere_unless_opened,
};

// The name of a rule.
std::string free_text_rule(Gbnf& grammar, std::span<const TextExit> exits, TextEnd end);

}  // namespace inspan
