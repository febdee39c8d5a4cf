#include "chat/answer/answer_syntax.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "chat/answer/answer_grammar.h"
#include "chat/answer/call_writer.h"

namespace inspan {
namespace {

bool may_call_tools(const AnswerRules& rules) {
    return !rules.tools.empty() && rules.choice != ToolChoice::none;
}

// Any JSON object, which comes at once unless the prompt has opened the reasoning.
bool is_json_mode(const AnswerRules& rules) {
    return !may_call_tools(rules) && rules.schema && *rules.schema == OrderedJson{{"type", "object"}};
}

// A template may trim the message that it leaves open.
const ReasoningTags* opened_tags(std::string_view prompt, std::string_view continued) {
    prompt = trim(prompt);
    continued = trim(continued);
    if (prompt.ends_with(continued)) prompt = trim(prompt.substr(0, prompt.size() - continued.size()));
    for (const ReasoningTags& tags : known_reasoning_tags) {
        const bool has_opened = prompt.ends_with(tags.start) || continued.starts_with(tags.start);
        if (tags.header_end.empty() && has_opened && continued.find(tags.end) == continued.npos) return &tags;
    }
    return nullptr;
}

}  // namespace

AnswerSyntax::AnswerSyntax(std::string_view template_source)
    : calls_(recognize_call_syntax(template_source)) {
    for (const ReasoningTags& tags : known_reasoning_tags)
        if (reasoning_ == nullptr && template_source.find(tags.start) != template_source.npos)
            reasoning_ = &tags;
}

std::string_view AnswerSyntax::name() const {
    return calls_ != nullptr ? std::string_view(calls_->name) : "";
}

bool AnswerSyntax::is_marker(std::string_view spelling) const {
    const auto marks_reasoning = [&](const ReasoningTags& tags) {
        return tags.start.starts_with(spelling) || spelling == tags.end || spelling == tags.header_end;
    };
    if (spelling.size() < 2) return false;
    if (reasoning_ == &harmony_tags && (harmony_turn.starts_with(spelling) || spelling == "<|constrain|>"))
        return true;
    return std::ranges::any_of(known_reasoning_tags, marks_reasoning) ||
           (calls_ != nullptr && calls_->spells(spelling));
}

std::string AnswerSyntax::opening(std::string_view prompt, const AnswerRules& rules) const {
    return std::string(is_json_mode(rules) && prompt.ends_with(harmony_turn) ? harmony_final : "");
}

AnswerLayout AnswerSyntax::layout(std::string_view prompt, const AnswerRules& rules) const {
    AnswerLayout layout{.start = AnswerLayout::Start::undecided,
                        .is_continued = !trim(rules.continued).empty()};
    if (!rules.tools.empty()) layout.calls = calls_;
    const bool must_call = layout.calls != nullptr && rules.choice == ToolChoice::required;
    layout.is_shaped = !must_call && (rules.schema || !rules.grammar.empty());
    const bool has_headers = calls_ != nullptr && calls_->place == CallSyntax::Place::header;
    if (has_headers ||
        (layout.calls == nullptr && (prompt.ends_with(harmony_turn) || prompt.ends_with(harmony_final)))) {
        layout.tags = &harmony_tags;
        if (layout.is_continued || prompt.ends_with(harmony_final))
            layout.start = AnswerLayout::Start::content;
        return layout;
    }
    layout.tags = opened_tags(prompt, rules.continued);
    if (layout.tags != nullptr) {
        layout.start = AnswerLayout::Start::reasoning;
    } else if (layout.is_continued) {
        layout.start = AnswerLayout::Start::content;
    } else if (reasoning_ != nullptr && reasoning_ != &harmony_tags && !is_json_mode(rules) &&
               !trim(prompt).ends_with(reasoning_->end)) {
        layout.tags = reasoning_;
    }
    return layout;
}

Constraint AnswerSyntax::constraint(std::string_view prompt, const AnswerRules& rules) const {
    if (calls_ == nullptr && may_call_tools(rules))
        throw bad_input(
            "the model's chat template shows no syntax of tool calls that inspan knows; leave out the tools, "
            "or "
            "serve it with a --chat-template that has one");
    return answer_constraint(layout(prompt, rules), rules);
}

AnswerParser AnswerSyntax::parser(std::string_view prompt, const AnswerRules& rules) const {
    return {layout(prompt, rules), rules};
}

// With no syntax of its own, a model is shown the most common one.
MarkedText AnswerSyntax::write_calls(std::span<const ToolCall> calls) const {
    return write_calls_in(calls_ != nullptr ? *calls_ : *recognize_call_syntax("<tool_call></tool_call>"),
                          calls);
}

}  // namespace inspan
