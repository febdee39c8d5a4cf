// The grammar of a whole answer: its reasoning, and then its content or its calls.
#pragma once

#include "chat/answer/answer_layout.h"
#include "chat/answer/answer_rules.h"
#include "grammar/constraint.h"

namespace inspan {

// Wherever it can, this leaves the text free until a trigger, which costs sampling nothing.
Constraint answer_constraint(const AnswerLayout& layout, const AnswerRules& rules);

}  // namespace inspan
