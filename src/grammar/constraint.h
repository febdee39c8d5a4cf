// What sampling holds an answer to.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace inspan {

struct Constraint {
    // In llama.cpp's GBNF, from the rule `root`; empty for a free answer. It matches the tokens' pieces, in
    // which the markers of calls and reasoning are spelt out. The answer can end only where it is complete.
    std::string grammar;
    // If there are any, the text is free until it holds one, and the grammar applies from that one's start.
    std::vector<std::string> triggers;
    bool needs_trigger = false;  // the answer may not end while it is free

    bool operator==(const Constraint&) const = default;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Constraint, grammar, triggers, needs_trigger)

}  // namespace inspan
