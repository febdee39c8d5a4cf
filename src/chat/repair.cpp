#include "chat/repair.h"

#include <unordered_map>

#include "base/error.h"
#include "base/strings.h"

namespace inspan {
namespace {

using Turns = std::vector<Turn>;

void add_paragraph(MarkedText& text, const MarkedText& more) {
    if (!text.empty() && !more.empty()) text += "\n\n";
    text += more;
}

// Clients that know no field for reasoning send it back where the model wrote it, at the start of its answer.
// Those two tags were the model's tokens, and stay so.
MarkedText answer_content(const std::string& text) {
    MarkedText whole = MarkedText::literal(text);
    const size_t begin = std::min(text.find_first_not_of(" \n"), text.size());
    for (const auto& [start, end] :
         {std::pair<std::string, std::string>{"<think>", "</think>"}, {"[THINK]", "[/THINK]"}}) {
        if (text.compare(begin, start.size(), start) != 0) continue;
        const size_t inside = begin + start.size();
        const size_t close = text.find(end, inside);
        const MarkedText opened = whole.substr(0, begin) + start + whole.substr(inside, close - inside);
        return close == std::string::npos ? opened : opened + end + whole.substr(close + end.size());
    }
    return whole;
}

// A call that was cut off, or that another server let through, may hold anything.
std::string as_object(const std::string& arguments) {
    if (trim(arguments).empty()) return "{}";
    try {
        if (parse_ordered_json(arguments, "").is_object()) return arguments;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
    return dump_ordered_json({{"arguments", arguments}});
}

std::string short_id(const std::string& id) {
    constexpr size_t size = 9;
    if (id.size() == size && name_key(id).size() == size) return id;
    return fmt::format("{:016x}", std::hash<std::string>()(id)).substr(0, size);
}

Turns turns_of(const Conversation& conversation, const TemplateTraits& traits) {
    Turns turns;
    std::unordered_map<std::string, std::string> tool_of_call;
    for (const auto& [role, content, reasoning, calls, call_id, name] : conversation.messages) {
        const MarkedText text = role == "assistant" ? answer_content(content) : MarkedText::literal(content);
        Turn& turn = turns.emplace_back(Turn{role, text, reasoning, calls, call_id, name});
        for (ToolCall& call : turn.calls) {
            call.arguments = as_object(call.arguments);
            tool_of_call[call.id] = call.name;
            if (traits.short_ids) call.id = short_id(call.id);
        }
        if (role == "tool" && name.empty() && !traits.unnamed_results) turn.name = tool_of_call[call_id];
        if (role == "tool" && traits.short_ids) turn.call_id = short_id(call_id);
    }
    return turns;
}

void describe_tools(Turns& turns, std::span<const Tool> tools, const AnswerSyntax& syntax) {
    if (syntax.name().empty())
        throw bad_input("it shows neither tools nor how to call them, so this model cannot be given 'tools'");
    MarkedText text = "You can call these tools:\n\n";
    for (const Tool& tool : tools)
        text += MarkedText::literal(dump_ordered_json(tool_definition(tool, {})["function"])) + "\n";
    const ToolCall example{"call00001", "tool_name", R"({"parameter": "value"})"};
    text += MarkedText("\nWrite a call like this:\n\n") + syntax.write_calls({&example, 1});
    if (turns.empty() || turns.front().role != "system") turns.insert(turns.begin(), {"system"});
    add_paragraph(turns.front().content, text);
}

// A later system message joins what the user or a tool has just said. As a turn of its own it would count as
// a new question, at which many templates drop the reasoning that came before.
Turns with_systems_placed(Turns given, const TemplateTraits& traits) {
    const auto answer = std::ranges::find(given.rbegin(), given.rend(), "assistant", &Turn::role);
    const bool ends_in_question =
        answer == given.rend() || (answer != given.rbegin() && answer->calls.empty());
    const bool shows_system = traits.system && (traits.system_after_result || ends_in_question);
    Turns turns;
    bool is_leading = true;
    bool joins_question = false;
    for (Turn& turn : given) {
        const bool is_system = turn.role == "system";
        is_leading = is_leading && is_system;
        const bool stays =
            shows_system && (is_leading ? turns.empty() || traits.several_systems : traits.late_system);
        const bool moves = is_system && !stays;
        if (moves) turn.role = "user";
        if ((moves && !turns.empty() && turns.back().role != "assistant") ||
            (joins_question && turn.role == "user")) {
            add_paragraph(turns.back().content, turn.content);
            joins_question = joins_question && moves;
        } else {
            turns.push_back(std::move(turn));
            joins_question = moves;
        }
    }
    return turns;
}

// Each call gets a turn of its own, followed by its result.
Turns with_single_calls(Turns given) {
    Turns turns;
    for (size_t next = 0; next < given.size();) {
        Turn turn = std::move(given[next++]);
        const std::vector<ToolCall> calls = std::exchange(turn.calls, {});
        if (calls.empty()) {
            turns.push_back(std::move(turn));
            continue;
        }
        std::unordered_map<std::string_view, size_t> places;
        for (size_t i = 0; i < calls.size(); ++i) places.emplace(calls[i].id, i);
        std::vector<Turns> results(calls.size());
        for (size_t i = 0; next < given.size() && given[next].role == "tool"; ++i, ++next) {
            const auto place = places.find(given[next].call_id);
            const bool is_known = place != places.end() && results[place->second].empty();
            results[is_known ? place->second : std::min(i, calls.size() - 1)].push_back(
                std::move(given[next]));
        }
        for (size_t i = 0; i < calls.size(); ++i) {
            turn.calls = {calls[i]};
            turns.push_back(std::exchange(turn, {"assistant"}));
            std::ranges::move(results[i], std::back_inserter(turns));
        }
    }
    return turns;
}

void fit_calls(Turn& turn, const TemplateTraits& traits, const AnswerSyntax& syntax) {
    if (turn.calls.empty()) return;
    if (!traits.calls || (!traits.calls_with_content && !turn.content.empty())) {
        turn.content += syntax.write_calls(std::exchange(turn.calls, {}));
    } else if (!traits.calls_with_content_and_reasoning && !turn.content.empty() && !turn.reasoning.empty()) {
        turn.reasoning += "\n\n" + std::exchange(turn.content, {}).bytes();
    }
}

bool awaits_result(const Turn& turn) {
    return turn.role == "tool" || !turn.calls.empty();
}

void place_results(Turns& turns, const TemplateTraits& traits) {
    bool is_awaited = false;
    for (Turn& turn : turns) {
        if (turn.role == "tool" && !(traits.results && (is_awaited || traits.lone_results)))
            turn = {"user", "<tool_response>\n" + turn.content + "\n</tool_response>"};
        is_awaited = awaits_result(turn);
    }
}

// A question comes first, every call has a result, and questions and answers alternate around those.
Turns alternating(Turns given, const TemplateTraits& traits) {
    Turns turns;
    for (Turn& turn : given) {
        const std::string before = turns.empty() ? "system" : turns.back().role;
        // Mistral's refuses an empty answer, which is what one that was cut off in its reasoning leaves.
        if (turn.role == "assistant" && turn.content.empty() && turn.calls.empty()) turn.content = " ";
        if (turn.role == "assistant" && before == "system") turns.push_back({"user"});
        if (turn.role == "user" && traits.results && !turns.empty() && awaits_result(turns.back())) {
            if (before != "tool") {
                const ToolCall call = turns.back().calls.back();
                turns.push_back({.role = "tool", .call_id = call.id, .name = call.name});
            }
            add_paragraph(turns.back().content, turn.content);
        } else if (turn.role == before && (before == "user" || before == "assistant")) {
            add_paragraph(turns.back().content, turn.content);
            turns.back().reasoning += turn.reasoning;
            std::ranges::move(turn.calls, std::back_inserter(turns.back().calls));
        } else {
            turns.push_back(std::move(turn));
        }
    }
    return turns;
}

}  // namespace

OrderedJson tool_definition(const Tool& tool, const TemplateTraits& traits) {
    OrderedJson function{{"name", tool.name}};
    if (!tool.description.empty() || !traits.bare_tools) function["description"] = tool.description;
    if (!tool.parameters.is_null()) {
        function["parameters"] = tool.parameters;
    } else if (!traits.bare_tools) {
        function["parameters"] = {{"type", "object"}, {"properties", OrderedJson::object()}};
    }
    return {{"type", "function"}, {"function", std::move(function)}};
}

std::vector<Turn> repaired_turns(const Conversation& conversation, const TemplateTraits& traits,
                                 const AnswerSyntax& syntax) {
    Turns turns = turns_of(conversation, traits);
    if (!traits.tools && !conversation.tools.empty()) describe_tools(turns, conversation.tools, syntax);
    if (turns.empty()) return turns;
    turns = with_systems_placed(std::move(turns), traits);
    place_results(turns, traits);
    if (!traits.any_order) turns = alternating(std::move(turns), traits);
    if (traits.calls && !traits.several_calls) turns = with_single_calls(std::move(turns));
    for (Turn& turn : turns) fit_calls(turn, traits, syntax);
    return turns;
}

}  // namespace inspan
