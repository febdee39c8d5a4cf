#include "support/answers.h"

#include <gtest/gtest.h>

#include <random>

#include "base/error.h"
#include "support/grammars.h"

namespace inspan::test {
namespace {

// Writes `call` for each call `c`, with its function as `f`.
std::string calling_template(const std::string& call, const std::string& before = "",
                             const std::string& after = "", const std::string& macros = "") {
    return macros +
           "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}({{ m.role }})"
           "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
           "{{ m.content or '' }}{% if m.tool_calls %}" +
           before + "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}" + after +
           "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}(assistant){% endif %}";
}

std::string each_argument(const std::string& text) {
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}";
}

std::string dsml_template(const std::string& block) {
    return calling_template(
        "<｜DSML｜invoke name=\"{{ f.name }}\">\n" +
            each_argument("<｜DSML｜parameter name=\"{{ k }}\" string=\"{{ (v is string) | tojson }}\">"
                          "{{ v if v is string else v | tojson }}</｜DSML｜parameter>\n") +
            "</｜DSML｜invoke>\n",
        "{{ '\\n\\n' }}<｜DSML｜" + block + ">\n", "</｜DSML｜" + block + ">");
}

const char* const gemma_macro =
    R"({% macro put(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }})"
    "{% for k, x in v | dictsort %}{{ k }}:{{ put(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ put(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}";

const char* const harmony_template =
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.reasoning_content %}<|channel|>analysis<|message|>{{ m.reasoning_content "
    "}}<|end|><|start|>assistant"
    "{% endif %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% if m.content %}"
    "<|channel|>commentary<|message|>{{ m.content }}<|end|><|start|>assistant<|channel|>commentary "
    "to=functions.{{ f.name }} <|constrain|>json{% else %} to=functions.{{ f.name }}<|channel|>commentary "
    "json"
    "{% endif %}<|message|>{{ f.arguments | tojson }}{% else %}<|message|>{{ m.content }}{% endif %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}";

}  // namespace

std::ostream& operator<<(std::ostream& stream, const ReadAnswer& answer) {
    stream << fmt::format("reasoning {:?}, content {:?}, stop {:?}", answer.reasoning, answer.content,
                          answer.stop);
    for (const ReadCall& call : answer.calls)
        stream << fmt::format(", {} {}{}", call.name, call.arguments, call.is_whole ? "" : " (cut off)");
    return stream;
}

ReadAnswer read_answer(AnswerParser parser, std::string_view text, uint64_t seed) {
    using Kind = AnswerEvent::Kind;
    std::mt19937_64 random(seed);
    ReadAnswer answer;
    for (size_t at = 0, size = 1; size > 0; at += size) {
        size = std::min(text.size() - at, seed == 0 ? text.size() : seed == 1 ? 1 : 1 + random() % 9);
        const bool last = at + size == text.size();
        for (const AnswerEvent& event : parser.add(text.substr(at, size), last)) {
            if (event.kind == Kind::call) {
                answer.calls.push_back({event.text});
            } else if (event.kind == Kind::call_end) {
                answer.calls.back().is_whole = true;
            } else if (event.kind == Kind::arguments) {
                answer.calls.back().arguments += event.text;
            } else {
                if (text.substr(event.offset, event.text.size()) != event.text)
                    ADD_FAILURE() << "offset in " << text;
                // An event that split a character would not survive this.
                (event.kind == Kind::content ? answer.content : answer.reasoning) +=
                    Json::parse(dump_json(event.text));
            }
        }
        if (last) break;
    }
    answer.stop = parser.stop();
    return answer;
}

bool constraint_admits(const Constraint& constraint, std::string_view text) {
    if (constraint.grammar.empty()) return true;
    size_t start = constraint.triggers.empty() ? 0 : std::string::npos;
    for (const std::string& trigger : constraint.triggers) start = std::min(start, text.find(trigger));
    if (start == std::string::npos) return !constraint.needs_trigger;
    return grammar_accepts(constraint.grammar, text.substr(start));
}

const std::map<std::string, std::string>& call_templates() {
    const std::string arguments = "{{ f.arguments | tojson }}";
    const std::string object = R"({"name": "{{ f.name }}", "arguments": )" + arguments;
    const std::string comma = "{{ '' if loop.last else ', ' }}";
    const std::string bare = "{{ v if v is string else v | tojson }}";
    static const std::map<std::string, std::string> templates{
        {"hermes", calling_template("{{ '\\n' }}<tool_call>\n" + object + "}\n</tool_call>")},
        {"granite-3", calling_template(object + "}" + comma, "<|tool_call|>[", "]")},
        {"llama-3", calling_template(R"({"name": "{{ f.name }}", "parameters": )" + arguments + "}", "", "",
                                     "<|start_header_id|>")},
        {"mistral",
         calling_template("[TOOL_CALLS]{{ f.name }}{{ '[CALL_ID]a1B2c3D4e' if loop.first else '' }}[ARGS]" +
                          arguments)},
        {"mistral-nemo", calling_template(object + R"(, "id": "a1B2c3D4e"})" + comma, "[TOOL_CALLS] [", "]")},
        {"deepseek-v3",
         calling_template("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n" + arguments +
                              "\n```<｜tool▁call▁end｜>",
                          "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")},
        {"deepseek-v3.1", calling_template("<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + arguments +
                                               "<｜tool▁call▁end｜>",
                                           "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")},
        {"deepseek-v3.2", dsml_template("function_calls")},
        {"deepseek-v4", dsml_template("tool_calls")},
        {"kimi-k2",
         calling_template(
             "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>" +
                 arguments + "<|tool_call_end|>",
             "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")},
        {"qwen3-coder", calling_template("{{ '\\n' }}<tool_call>\n<function={{ f.name }}>\n" +
                                         each_argument("<parameter={{ k }}>\n{{ v | tojson if v is mapping "
                                                       "or (v is sequence and v is not string) else v }}"
                                                       "\n</parameter>\n") +
                                         "</function>\n</tool_call>")},
        {"glm",
         calling_template("<tool_call>{{ f.name }}" +
                          each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + bare + "</arg_value>") +
                          "</tool_call>")},
        {"minimax-m2",
         calling_template("<invoke name=\"{{ f.name }}\">\n" +
                              each_argument("<parameter name=\"{{ k }}\">" + bare + "</parameter>\n") +
                              "</invoke>\n",
                          "{{ '\\n' }}<minimax:tool_call>\n", "</minimax:tool_call>")},
        {"gemma-4", calling_template("<|tool_call>call:{{ f.name }}{{ put(f.arguments) }}<tool_call|>", "",
                                     "", gemma_macro)},
        {"harmony", harmony_template},
    };
    return templates;
}

}  // namespace inspan::test
