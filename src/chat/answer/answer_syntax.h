// How a model writes its reasoning and its tool calls, as its chat template shows.
#pragma once

#include <span>

#include "chat/answer/answer_parser.h"
#include "chat/answer/answer_rules.h"
#include "grammar/constraint.h"
#include "text/marked_text.h"

namespace inspan {

struct CallSyntax;
struct ReasoningTags;

// Any thread may use it. `prompt` is the rendered text that the answer follows.
class AnswerSyntax {
public:
    explicit AnswerSyntax(std::string_view template_source);

    // Of the calls' syntax; empty if the template shows none that inspan knows.
    std::string_view name() const;
    // Whether a control token marks off reasoning or calls, so that its piece must be its spelling.
    bool is_marker(std::string_view spelling) const;

    // What must be added to the prompt, as special tokens where it spells them, before the two below.
    std::string opening(std::string_view prompt, const AnswerRules& rules) const;
    // Throws bad_input for a schema at fault, and for tools with no syntax.
    Constraint constraint(std::string_view prompt, const AnswerRules& rules) const;
    AnswerParser parser(std::string_view prompt, const AnswerRules& rules) const;

    // The text that the model writes for these, for templates that do not render past calls. Names, keys
    // and values are literal.
    MarkedText write_calls(std::span<const ToolCall> calls) const;

private:
    AnswerLayout layout(std::string_view prompt, const AnswerRules& rules) const;

    const CallSyntax* calls_;
    const ReasoningTags* reasoning_ = nullptr;  // that the template shows
};

}  // namespace inspan
