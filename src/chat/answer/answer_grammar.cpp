#include "chat/answer/answer_grammar.h"

#include <cctype>

#include "base/error.h"
#include "chat/answer/call_grammar.h"
#include "chat/answer/fixed_text.h"
#include "grammar/gbnf_check.h"

namespace inspan {
namespace {

constexpr std::string_view user_rule_prefix = "user--";

// Gives every rule of a well-formed grammar a name that none of ours has.
std::string with_prefixed_rules(std::string_view grammar) {
    const auto is_in_name = [&](size_t at) {
        return std::isalnum(static_cast<unsigned char>(grammar[at])) != 0 || grammar[at] == '-';
    };
    constexpr std::string_view openers = "\"[{<#", closers = "\"]}>\n";
    std::string renamed;
    char closer = 0;
    for (size_t at = 0; at < grammar.size(); ++at) {
        const char byte = grammar[at];
        if (closer == 0 && is_in_name(at) && (at == 0 || !is_in_name(at - 1))) renamed += user_rule_prefix;
        renamed += byte;
        if (closer == 0) {
            if (const size_t kind = openers.find(byte); kind != openers.npos) closer = closers[kind];
        } else if (byte == closer || (closer == '\n' && byte == '\r')) {
            closer = 0;
        } else if (byte == '\\' && closer != '\n' && at + 1 < grammar.size()) {
            renamed += grammar[++at];
        }
    }
    return renamed;
}

class AnswerGrammar {
public:
    AnswerGrammar(const AnswerLayout& layout, const AnswerRules& rules) : layout_(layout), rules_(rules) {
        if (layout.calls == nullptr) return;
        must_call_ = rules.choice == ToolChoice::required;
        if (rules.choice != ToolChoice::none) {
            calls_ = call_exits(grammar_, *layout.calls, rules);
        } else if (!layout.is_shaped) {
            for (const std::string& marker : layout.calls->markers()) calls_.push_back({marker});
        }
    }

    Constraint build() {
        if (layout_.tags == &harmony_tags) return finish(messages());
        if (!must_call_ && !layout_.is_shaped && calls_in(CallSyntax::Place::anywhere))
            return free_until(calls_, TextEnd::anywhere);
        if (layout_.start == AnswerLayout::Start::reasoning)
            return free_until(reasoning_exits(*layout_.tags), TextEnd::at_exit);
        if (!must_call_ && !layout_.is_shaped)
            return finish(free_content(layout_.start == AnswerLayout::Start::undecided));
        if (layout_.start == AnswerLayout::Start::content || layout_.tags == nullptr) return finish(body());
        return finish(fmt::format("{} {} {} | {}", gap(), gbnf_literal(layout_.tags->start),
                                  reasoning(*layout_.tags), body()));
    }

private:
    bool calls_in(CallSyntax::Place place) const {
        return layout_.calls != nullptr && layout_.calls->place == place;
    }
    std::string gap() { return pattern_grammar(grammar_, "~"); }

    Constraint finish(const std::string& root) const { return {grammar_.finish(root) + user_rules_}; }

    static std::vector<std::string> taken(std::span<const TextExit> exits) {
        std::vector<std::string> choices;
        for (const TextExit& exit : exits)
            if (exit.then) choices.push_back(gbnf_literal(exit.marker) + " " + *exit.then);
        return choices;
    }

    // A trigger cannot be forbidden.
    Constraint free_until(std::span<const TextExit> exits, TextEnd end) {
        const std::vector<std::string> choices = taken(exits);
        if (choices.size() < exits.size()) return finish(free_text_rule(grammar_, exits, end));
        Constraint constraint = finish(fmt::to_string(fmt::join(choices, " | ")));
        for (const TextExit& exit : exits) constraint.triggers.push_back(exit.marker);
        constraint.needs_trigger = end == TextEnd::at_exit;
        return constraint;
    }

    // A call ends the reasoning as its closing tag would.
    std::vector<TextExit> reasoning_exits(const ReasoningTags& tags) {
        std::vector<TextExit> exits =
            calls_in(CallSyntax::Place::anywhere) ? calls_ : std::vector<TextExit>();
        // A schema's content has a gap of its own.
        const bool needs_gap = layout_.is_shaped && !rules_.schema;
        exits.push_back({std::string(tags.end), (needs_gap ? gap() + " " : "") + body()});
        return exits;
    }

    std::string reasoning(const ReasoningTags& tags) {
        return free_text_rule(grammar_, reasoning_exits(tags), TextEnd::at_exit);
    }

    // What follows the reasoning.
    std::string body() {
        if (!body_.empty()) return body_;
        if (!must_call_ && !layout_.is_shaped) return body_ = free_content(false);
        std::vector<std::string> choices = taken(calls_);
        for (std::string& choice : choices) choice.insert(0, gap() + " ");
        if (layout_.is_shaped) choices.push_back(shaped_content());
        return body_ = grammar_.rule("body", fmt::to_string(fmt::join(choices, " | ")));
    }

    // For syntaxes whose calls stand only at the start of the content.
    std::string free_content(bool may_reason) {
        std::vector<TextExit> exits = calls_;
        for (const ReasoningTags& tags :
             std::span(known_reasoning_tags).first(may_reason ? known_reasoning_tags.size() : 0)) {
            exits.push_back({std::string(tags.start)});
            if (tags.header_end.empty()) exits.back().then = reasoning(tags);
        }
        return free_text_rule(grammar_, exits, TextEnd::anywhere_unless_opened);
    }

    std::string shaped_content() {
        if (rules_.schema) {
            SchemaCompiler compiler(grammar_, *rules_.schema, "the response's schema", rules_.strict_schema);
            return fmt::format("{} ({})", gap(), compiler.value(*rules_.schema));
        }
        check_gbnf(rules_.grammar, "grammar");
        user_rules_ = "\n" + with_prefixed_rules(rules_.grammar) + "\n";
        return std::string(user_rule_prefix) + "root";
    }

    // Harmony's series of messages, of which the last is the final one or a call.
    std::string messages() {
        const std::string end(harmony_tags.end);
        const std::string message = grammar_.declare("message");
        const std::string next = gbnf_literal(harmony_turn) + " " + message;
        const std::string text = free_text_rule(grammar_, std::array{TextExit{end, next}}, TextEnd::at_exit);
        const auto header = [](std::string_view channel) {
            return fmt::format("{}{}{}", harmony_tags.start, channel, harmony_tags.header_end);
        };
        std::vector<std::string> choices = taken(calls_);
        choices.push_back(gbnf_literal(header("analysis")) + " " + text);
        // Commentary is content too.
        if (!layout_.is_shaped) choices.push_back(gbnf_literal(header("commentary")) + " " + text);
        std::string content = gbnf_literal(end) + " " + next;
        if (!must_call_) {
            content = layout_.is_shaped
                          ? shaped_content()
                          : free_text_rule(grammar_, std::array{TextExit{end}}, TextEnd::anywhere);
            for (const char* channel : {"final", "final <|constrain|>json"})
                choices.push_back(gbnf_literal(header(channel)) + " " + content);
        }
        grammar_.define(message, fmt::to_string(fmt::join(choices, " | ")));
        return layout_.start == AnswerLayout::Start::content ? content : message;
    }

    const AnswerLayout& layout_;
    const AnswerRules& rules_;
    Gbnf grammar_;
    bool must_call_ = false;
    std::vector<TextExit> calls_;
    std::string body_;
    std::string user_rules_;
};

}  // namespace

Constraint answer_constraint(const AnswerLayout& layout, const AnswerRules& rules) {
    if (layout.calls == nullptr && !layout.is_shaped) return {};
    return AnswerGrammar(layout, rules).build();
}

}  // namespace inspan
