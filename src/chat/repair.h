// Puts what a chat template would drop or refuse in a form that it shows.
#pragma once

#include "chat/answer/answer_syntax.h"
#include "chat/template_traits.h"
#include "text/marked_text.h"

namespace inspan {

// A message whose content may hold the model's own markers beside the request's literal text.
struct Turn {
    std::string role;
    MarkedText content;
    std::string reasoning;
    std::vector<ToolCall> calls;  // their arguments are JSON objects
    std::string call_id;
    std::string name;
};

// Messages that are added to a conversation leave the turns of the earlier ones as they were, up to the last,
// so that its prompts share their beginning. Throws for tools that the model has no way to call.
std::vector<Turn> repaired_turns(const Conversation& conversation, const TemplateTraits& traits,
                                 const AnswerSyntax& syntax);

// The tool as transformers passes it to templates.
OrderedJson tool_definition(const Tool& tool, const TemplateTraits& traits);

}  // namespace inspan
