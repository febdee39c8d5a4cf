// Writes tool calls as a model would.
#pragma once

#include <span>

#include "chat/answer/call_syntax.h"
#include "chat/conversation.h"
#include "text/marked_text.h"

namespace inspan {

// Arguments that are not a JSON object are written as they are, or left out where the syntax has no JSON.
MarkedText write_calls_in(const CallSyntax& syntax, std::span<const ToolCall> calls);

// In every object, as Jinja's dictsort orders them: whatever their case.
OrderedJson with_sorted_keys(const OrderedJson& value);

}  // namespace inspan
