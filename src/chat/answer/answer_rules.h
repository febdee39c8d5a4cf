// What a request demands of an answer, in any model's syntax.
#pragma once

#include <optional>

#include "chat/conversation.h"

namespace inspan {

enum class ToolChoice { automatic, none, required };

struct AnswerRules {
    std::vector<Tool> tools;  // that may be called; for a named function, only that one, with `required`
    ToolChoice choice = ToolChoice::automatic;
    bool parallel_calls = true;
    // At most one of these two shapes the content.
    std::optional<OrderedJson> schema;
    std::string grammar;  // GBNF
    bool strict_schema = false;
    std::vector<std::string> stops;  // apply to the content alone
    std::string continued;  // the content that the answer goes on from, if the last message is left open
};

}  // namespace inspan
