#include "chat/answer/call_syntax.h"

#include <algorithm>

namespace inspan {
namespace {

// For calls that are JSON objects.
const std::string name_field = R"({~"name": ")";
const std::string arguments_field = R"(", "arguments": )";

CallSyntax hermes_calls() {
    return {.name = "hermes",
            .signs = {"<tool_call>", "</tool_call>"},
            .counter_signs = {"<tool_calls>", "<invoke "},
            .openings = {{"<tool_call>", "\n" + name_field}},
            .after_name = {arguments_field},
            .tail = {"~}\n</tool_call>"},
            .between = "\n<tool_call>\n" + name_field};
}

// Its models also write the marker without its bars.
CallSyntax granite3_calls() {
    return {.name = "granite-3",
            .signs = {"<|tool_call|>"},
            .openings = {{"<|tool_call|>", "~[~" + name_field}, {"<tool_call>", "~[~" + name_field}},
            .after_name = {arguments_field},
            .tail = {"~}"},
            .between = "~, " + name_field,
            .close = "~]"};
}

CallSyntax llama3_calls() {
    const std::string typed = R"({"type": "function")";
    return {.name = "llama-3",
            .signs = {"<|start_header_id|>", R"("parameters")"},
            .place = CallSyntax::Place::content_start,
            .openings = {{R"({"name")", R"(: ")"},
                         {typed, R"(, "name": ")"},
                         {"<|python_tag|>", "~" + name_field},
                         {"<|python_tag|>", typed + R"(, "name": ")"}},
            .after_name = {R"(", "parameters": )"},
            .tail = {"~}"}};
}

CallSyntax mistral_calls() {
    return {.name = "mistral",
            .signs = {"[TOOL_CALLS]", "[ARGS]"},
            .openings = {{"[TOOL_CALLS]"}},
            .after_name = {"[ARGS]~", "[CALL_ID]#[ARGS]~"},
            .between = "~[TOOL_CALLS]"};
}

CallSyntax mistral_nemo_calls() {
    return {.name = "mistral-nemo",
            .signs = {"[TOOL_CALLS]"},
            .openings = {{"[TOOL_CALLS]", "~[~" + name_field}},
            .after_name = {arguments_field},
            .tail = {"~}", R"(, "id": "#"~})"},
            .between = "~, " + name_field,
            .close = "~]"};
}

CallSyntax deepseek_v3_calls() {
    const std::string call = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>";
    return {.name = "deepseek-v3",
            .signs = {"<｜tool▁calls▁begin｜>", "```json"},
            .openings = {{"<｜tool▁calls▁begin｜>", "~" + call}},
            .after_name = {"\n```json\n"},
            .tail = {"\n```~<｜tool▁call▁end｜>"},
            .between = "\n" + call,
            .close = "~<｜tool▁calls▁end｜>"};
}

CallSyntax deepseek_v31_calls() {
    return {.name = "deepseek-v3.1",
            .signs = {"<｜tool▁calls▁begin｜>"},
            .openings = {{"<｜tool▁calls▁begin｜>", "~<｜tool▁call▁begin｜>"}},
            .after_name = {"<｜tool▁sep｜>~"},
            .tail = {"~<｜tool▁call▁end｜>"},
            .between = "~<｜tool▁call▁begin｜>",
            .close = "~<｜tool▁calls▁end｜>"};
}

CallSyntax dsml_calls(const std::string& name, const std::string& block) {
    const std::string call = "\n<｜DSML｜invoke name=\"";
    return {.name = name,
            .signs = {"｜DSML｜", block + ">"},
            .openings = {{"<｜DSML｜" + block + ">", call}},
            .after_name = {"\">"},
            .between = call,
            .close = "\n</｜DSML｜" + block + ">",
            .parameters = ParameterTags{"<｜DSML｜parameter name=\"", R"(" string="true">)",
                                        R"(" string="false">)", "</｜DSML｜parameter>", "</｜DSML｜invoke>"}};
}

CallSyntax kimi_k2_calls() {
    const std::string call = "~<|tool_call_begin|>~functions.";
    return {.name = "kimi-k2",
            .signs = {"<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>"},
            .openings = {{"<|tool_calls_section_begin|>", call}},
            .after_name = {":#~<|tool_call_argument_begin|>~"},
            .tail = {"~<|tool_call_end|>"},
            .between = call,
            .close = "~<|tool_calls_section_end|>"};
}

// Its models sometimes leave out the first tag.
CallSyntax qwen3_coder_calls() {
    return {.name = "qwen3-coder",
            .signs = {"<tool_call>", "<function=", "<parameter="},
            .openings = {{"<tool_call>", "\n<function="}, {"<function="}},
            .after_name = {">"},
            .tail = {"\n</tool_call>"},
            .between = "\n<tool_call>\n<function=",
            .parameters = ParameterTags{"<parameter=", ">", ">", "</parameter>", "</function>", "\n"}};
}

CallSyntax glm_calls() {
    const std::string before = "</arg_key>\n<arg_value>";
    return {.name = "glm",
            .signs = {"<tool_call>", "<arg_key>", "<arg_value>"},
            .openings = {{"<tool_call>"}},
            .between = "\n<tool_call>",
            .parameters = ParameterTags{"<arg_key>", before, before, "</arg_value>", "</tool_call>"}};
}

CallSyntax minimax_m2_calls() {
    const std::string call = "\n<invoke name=\"";
    return {.name = "minimax-m2",
            .signs = {"<minimax:tool_call>"},
            .openings = {{"<minimax:tool_call>", call}},
            .after_name = {"\">"},
            .between = call,
            .close = "\n</minimax:tool_call>",
            .parameters = ParameterTags{"<parameter name=\"", "\">", "\">", "</parameter>", "</invoke>"}};
}

CallSyntax gemma4_calls() {
    return {.name = "gemma-4",
            .signs = {"<|tool_call>", "<tool_call|>"},
            .openings = {{"<|tool_call>", "call:"}},
            .tail = {"<tool_call|>"},
            .between = "~<|tool_call>call:",
            .style = {.quote = "<|\"|>", .bare_keys = true},
            .sorts_keys = true};
}

// The recipient may stand before or after the channel. The token that ends the call also ends the answer.
CallSyntax harmony_calls() {
    CallSyntax syntax{.name = "harmony",
                      .signs = {"<|channel|>", "<|message|>", "to="},
                      .place = CallSyntax::Place::header,
                      .openings = {{"<|channel|>commentary to=", "functions."},
                                   {"<|channel|>analysis to=", "functions."},
                                   {" to=", "functions."}},
                      .after_name = {}};
    for (const std::string channel : {"", "<|channel|>commentary"})
        for (const char* type : {" <|constrain|>json", "<|constrain|>json", " json", " code", ""})
            syntax.after_name.push_back(channel + type + "<|message|>~");
    return syntax;
}

}  // namespace

std::vector<std::string> CallSyntax::markers() const {
    std::vector<std::string> found;
    for (const Opening& opening : openings)
        if (std::ranges::count(found, opening.marker) == 0) found.push_back(opening.marker);
    return found;
}

bool CallSyntax::spells(std::string_view text) const {
    const auto holds = [&](const std::string& fixed) { return fixed.find(text) != std::string::npos; };
    const ParameterTags tags = parameters.value_or(ParameterTags());
    return std::ranges::any_of(openings,
                               [&](const Opening& each) { return holds(each.marker + each.rest); }) ||
           std::ranges::any_of(after_name, holds) || std::ranges::any_of(tail, holds) ||
           std::ranges::any_of(std::array{between, close, style.quote, tags.open, tags.before_string,
                                          tags.before_other, tags.close, tags.end},
                               holds);
}

const CallSyntax* recognize_call_syntax(std::string_view template_source) {
    // The first that fits is taken, so a syntax stands before those whose signs it shares.
    static const std::vector<CallSyntax> syntaxes{harmony_calls(),
                                                  gemma4_calls(),
                                                  dsml_calls("deepseek-v3.2", "function_calls"),
                                                  dsml_calls("deepseek-v4", "tool_calls"),
                                                  deepseek_v3_calls(),
                                                  deepseek_v31_calls(),
                                                  kimi_k2_calls(),
                                                  minimax_m2_calls(),
                                                  mistral_calls(),
                                                  mistral_nemo_calls(),
                                                  qwen3_coder_calls(),
                                                  glm_calls(),
                                                  granite3_calls(),
                                                  hermes_calls(),
                                                  llama3_calls()};
    // A template may escape the quotes of a sign.
    std::string source(template_source);
    std::erase(source, '\\');
    const auto shows = [&](const std::string& sign) { return source.find(sign) != std::string::npos; };
    const auto found = std::ranges::find_if(syntaxes, [&](const CallSyntax& each) {
        return std::ranges::all_of(each.signs, shows) && std::ranges::none_of(each.counter_signs, shows);
    });
    return found == syntaxes.end() ? nullptr : &*found;
}

}  // namespace inspan
