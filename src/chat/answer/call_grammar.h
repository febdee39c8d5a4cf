// The grammar of tool calls in a syntax.
#pragma once

#include "chat/answer/answer_rules.h"
#include "chat/answer/call_syntax.h"
#include "chat/answer/free_text.h"

namespace inspan {

// Each of the syntax's markers, with the calls that follow it and end the answer. Throws bad_input for a tool
// that the syntax cannot write, and for a strict one whose schema cannot be enforced.
std::vector<TextExit> call_exits(Gbnf& grammar, const CallSyntax& syntax, const AnswerRules& rules);

}  // namespace inspan
