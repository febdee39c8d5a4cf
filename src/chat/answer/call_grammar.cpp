#include "chat/answer/call_grammar.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "chat/answer/call_reader.h"
#include "chat/answer/call_writer.h"

namespace inspan {
namespace {

std::string either(const std::vector<std::string>& choices) {
    return fmt::to_string(fmt::join(choices, " | "));
}

void check_tool_name(const std::string& name) {
    const auto is_unfit = [](unsigned char byte) {
        return byte < ' ' || std::strchr("\"\\<>[{", byte) != nullptr;
    };
    if (name.empty() || trim(name) != name || std::ranges::any_of(name, is_unfit))
        throw bad_input(R"(a model cannot call a tool named '{}'; leave out " \ < > [ {{ and outer spaces)",
                        name);
}

// The arguments of calls as a series of tags. Every value takes the < of the tag after it with it, so that a
// string has ended for good before the model chooses between another parameter and the end of the call.
class ParameterGrammar {
public:
    ParameterGrammar(Gbnf& grammar, const ParameterTags& tags) : grammar_(grammar), tags_(tags) {
        std::vector<TextExit> exits;
        std::vector<std::string> ends;
        for (const std::string gap : ParameterTags::gaps) {
            exits.push_back({tags.close + gap + "<", ""});
            ends.push_back(gbnf_literal(gap + "<"));
        }
        any_string_ = free_text_rule(grammar, exits, TextEnd::at_exit);
        next_tag_ = grammar.rule("next-tag", either(ends));
    }

    std::string arguments(SchemaCompiler& compiler, const OrderedJson& schema, const std::string& origin) {
        const std::vector<SchemaCompiler::Property> properties = compiler.properties();
        const ParameterTypes types = parameter_types(schema);
        std::string rest = gbnf_literal(tags_.end.substr(1));
        if (properties.empty() && takes_any_key(schema))
            rest = fmt::format("({})* {}", any_parameter(), rest);
        for (auto each = properties.rbegin(); each != properties.rend(); ++each) {
            if (each->name.size() > max_parameter_name_size ||
                each->name.find(tags_.before_string[0]) != std::string::npos)
                throw bad_input("{}: this model cannot write the name '{}' in a tag", origin, each->name);
            const auto known = types.find(each->name);
            const std::string values =
                value(compiler, *each->schema, known == types.end() ? any_parameter_type : known->second);
            if (values.empty() && each->required)
                throw bad_input("{}: no value fits '{}'", origin, each->name);
            if (values.empty()) continue;
            const std::string one =
                fmt::format("{} ({})", gbnf_literal(tags_.open.substr(1) + each->name), values);
            rest =
                grammar_.rule("parameters", fmt::format("({}){} {}", one, each->required ? "" : "?", rest));
        }
        return pattern_grammar(grammar_, "~<") + " " + rest;
    }

private:
    static bool takes_any_key(const OrderedJson& schema) {
        const auto others = schema.find("additionalProperties");
        return others == schema.end() ? !schema.contains("properties") : *others != false;
    }

    bool tells_type() const { return tags_.before_string != tags_.before_other; }

    std::string opened(const std::string& before, const std::string& text) {
        return fmt::format("{} {} {}", pattern_grammar(grammar_, before), gbnf_literal(tags_.padding), text);
    }

    std::string any_parameter() {
        const OrderedJson anything = OrderedJson::object();
        SchemaCompiler compiler(grammar_, anything, "", false);
        return fmt::format("{} [a-zA-Z0-9_.-]{{1,64}} ({})", gbnf_literal(tags_.open.substr(1)),
                           value(compiler, anything, any_parameter_type));
    }

    std::string value(SchemaCompiler& compiler, const OrderedJson& schema, JsonTypes types) {
        const std::string close = tags_.padding + tags_.close;
        std::vector<std::string> choices;
        if (const std::string string = compiler.bare_string_through(schema, tags_.close, tags_.padding);
            !string.empty()) {
            const bool is_free = string == grammar_.text_through(tags_.close);
            choices.push_back(opened(tags_.before_string, is_free ? any_string_ : string + " " + next_tag_));
            // Every other value is such a text too.
            if (is_free && !tells_type()) return choices[0];
        }
        if (std::string other = compiler.other_than_string(schema); !other.empty()) {
            for (const ValueWord& word : value_words)
                if ((types & word.type) != 0) other += " | " + gbnf_literal(word.python);
            choices.push_back(
                opened(tags_.before_other, fmt::format("({}) {} {}", other, gbnf_literal(close), next_tag_)));
        }
        return either(choices);
    }

    Gbnf& grammar_;
    const ParameterTags& tags_;
    std::string any_string_;
    std::string next_tag_;
};

class CallGrammar {
public:
    CallGrammar(Gbnf& grammar, const CallSyntax& syntax) : grammar_(grammar), syntax_(syntax) {
        if (syntax.parameters) parameters_.emplace(grammar, *syntax.parameters);
    }

    std::string arguments(const Tool& tool) {
        OrderedJson schema = tool.parameters;
        if (schema.is_null())
            schema = {{"properties", OrderedJson::object()}, {"additionalProperties", false}};
        try {
            return arguments(std::move(schema), tool);
        } catch (const Error&) {
            // One faulty schema among an agent's many should not stop it.
            if (tool.strict) throw;
            return arguments(schema_of_types(parameter_types(tool.parameters)), tool);
        }
    }

private:
    std::string arguments(OrderedJson schema, const Tool& tool) {
        const std::string origin = fmt::format("the parameters of the tool '{}'", tool.name);
        if (!schema.is_object() || schema.value("type", OrderedJson("object")) != "object")
            throw bad_input("{} must be a schema of the type object", origin);
        schema["type"] = "object";
        if (syntax_.sorts_keys) schema = with_sorted_keys(schema);
        SchemaCompiler compiler(grammar_, schema, origin, tool.strict, syntax_.style);
        if (!parameters_) return compiler.value(schema);
        if (tool.strict) check_enforceable(compiler, schema, origin);
        return parameters_->arguments(compiler, schema, origin);
    }

    // Tags hold each named parameter to its own schema, and do no more.
    static void check_enforceable(SchemaCompiler& compiler, const OrderedJson& schema,
                                  const std::string& origin) {
        compiler.value(schema);
        for (const auto& [keyword, value] : schema.items()) {
            const bool types_others =
                keyword == "additionalProperties" && value.is_object() && !value.empty();
            if (keyword == "anyOf" || keyword == "oneOf" || keyword == "enum" || keyword == "const" ||
                keyword == "minProperties" || keyword == "maxProperties" || keyword == "propertyNames" ||
                keyword == "patternProperties" || (types_others && compiler.properties().empty()))
                throw bad_input("{}: '{}' cannot be enforced at the top level in this model's syntax", origin,
                                keyword);
        }
    }

    Gbnf& grammar_;
    const CallSyntax& syntax_;
    std::optional<ParameterGrammar> parameters_;
};

}  // namespace

std::vector<TextExit> call_exits(Gbnf& grammar, const CallSyntax& syntax, const AnswerRules& rules) {
    CallGrammar builder(grammar, syntax);
    std::vector<Gbnf::Sequence> choices;
    for (const Tool& tool : rules.tools) {
        check_tool_name(tool.name);
        Gbnf::Sequence& choice = choices.emplace_back();
        for (const char32_t letter : code_points(tool.name)) choice.push_back(gbnf_literal(as_utf8(letter)));
        choice.push_back(pattern_grammar(grammar, syntax.after_name));
        choice.push_back(grammar.rule("arguments", builder.arguments(tool)));
    }
    const std::string call = grammar.one_of(std::move(choices)) + " " + pattern_grammar(grammar, syntax.tail);
    std::string series = call;
    if (rules.parallel_calls && !syntax.between.empty())
        series += fmt::format(" ({} {})*", pattern_grammar(grammar, syntax.between), call);
    const std::string calls =
        grammar.rule("calls", series + " " + pattern_grammar(grammar, syntax.close + "~"));

    std::vector<TextExit> exits;
    for (const std::string& marker : syntax.markers()) {
        std::vector<std::string> rests;
        for (const CallSyntax::Opening& opening : syntax.openings)
            if (opening.marker == marker) rests.push_back(opening.rest);
        exits.push_back({marker, pattern_grammar(grammar, rests) + " " + calls});
    }
    return exits;
}

}  // namespace inspan
