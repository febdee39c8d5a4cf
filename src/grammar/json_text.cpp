#include "grammar/json_text.h"

#include "base/error.h"

namespace inspan {
namespace {

// Each character has one spelling: itself, or the escape that JSON writers give it.
std::string json_spellings(const Characters& characters) {
    const Characters escaped{{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};
    std::vector<std::string> escapes;
    for (const auto& [first, last] : escaped) {
        for (char32_t character = first; character <= last; ++character) {
            if (!has_character(characters, character)) continue;
            const std::string text = Json(as_utf8(character)).dump();
            escapes.push_back(gbnf_literal(text.substr(2, text.size() - 3)));
        }
    }
    Characters excluded = all_but(characters);
    excluded.insert(excluded.end(), escaped.begin(), escaped.end());
    const Characters plain = all_but(excluded);
    if (escapes.empty()) return gbnf_class(plain);
    return fmt::format(R"({}"\\" ({}))", plain.empty() ? "" : gbnf_class(plain) + " | ",
                       fmt::join(escapes, " | "));
}

Characters bare_key_characters() {
    return all_but({{0, '"'}, {',', ','}, {':', ':'}, {'<', '<'}, {'{', '{'}, {'}', '}'}});
}

}  // namespace

// A model that wants to say something else would otherwise fill the context with spaces.
std::string JsonText::space() {
    return grammar_.rule("space", R"("" | " " | "\n" [ \t]{0,64})");
}

std::string JsonText::integer() {
    return grammar_.rule("integer", R"("-"? ("0" | [1-9] [0-9]{0,63}))");
}

// No number overflows a double.
std::string JsonText::number() {
    return grammar_.rule("number",
                         integer() + R"( ("." [0-9]{1,64})? ([eE] ("-" [0-9]? | "+"? [01]?) [0-9]{1,2})?)");
}

std::string JsonText::string(int64_t least, int64_t most) {
    if (!escapes()) {
        if (least == 0 && most == unbounded)
            return grammar_.rule("string",
                                 gbnf_literal(style_.quote) + ' ' + grammar_.text_through(style_.quote));
        Languages languages(grammar_.effort_left());
        return string(languages, languages.of_length(least, most));
    }
    if (least > most) return "";
    // Surrogates come in pairs, which count as one character.
    const std::string hex = grammar_.rule("hex", "[0-9a-fA-F]");
    const std::string character = fmt::format(
        R"([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" ([0-9a-cefA-CEF] {0} | [dD] ([0-7] | [89abAB] {0} {0} "\\u" [dD] [c-fC-F])) {0} {0}))",
        hex);
    return grammar_.rule("string", fmt::format(R"("\"" {} "\"")", grammar_.repeat(character, least, most)));
}

std::string JsonText::string(Languages& languages, Language content) {
    const std::string mark = gbnf_literal(style_.quote);
    const std::string rest = escapes() ? grammar_.texts_of(languages.automaton(content), json_spellings)
                                       : bare_string_through(languages, content, {style_.quote});
    return rest.empty() ? ""
                        : grammar_.rule("string", fmt::format("{} {} {}", mark, rest, escapes() ? mark : ""));
}

std::string JsonText::bare_string_through(Languages& languages, Language content, StringEnd end) {
    if (content == Language::any_text) return grammar_.text_through(end.mark);
    const Language ended = languages.then(content, languages.text(std::string(end.padding).append(end.mark)));
    return grammar_.texts_of(languages.automaton(languages.all_of({ended, languages.through(end.mark)})));
}

std::string JsonText::quoted(const std::string& text) const {
    return escapes() ? dump_json(text) : style_.quote + text + style_.quote;
}

std::string JsonText::key_start() const {
    return gbnf_literal(style_.bare_keys ? "" : style_.quote);
}

std::string JsonText::key_rest(std::string_view name) const {
    return gbnf_literal(style_.bare_keys ? name : quoted(std::string(name)).substr(style_.quote.size()));
}

std::string JsonText::key(Languages& languages, Language name) {
    if (name == Language::any_text) return any_key();
    if (!style_.bare_keys) return string(languages, name);
    const Language bare = languages.repeat(languages.one_of(bare_key_characters()), 1, unbounded);
    return grammar_.texts_of(languages.automaton(languages.all_of({name, bare})));
}

std::string JsonText::any_key() {
    return style_.bare_keys ? grammar_.rule("key", gbnf_class(bare_key_characters()) + '+') : string();
}

// Each depth has a rule of its own, so that an answer nests no deeper than parse_json reads.
std::string JsonText::any_value(int depth) {
    return grammar_.once(fmt::format("value {}{}", style_key(), depth), [&] {
        const std::string text = string();
        std::string scalar =
            grammar_.rule("scalar", fmt::format(R"({} | {} | "true" | "false" | "null")", text, number()));
        if (depth >= max_json_depth) return scalar;
        const std::string inner = any_value(depth + 1);
        const std::string member = fmt::format("{} {} {}", any_key(), colon(), inner);
        return grammar_.rule("value", fmt::format(R"({0} | "[" {1} ({3} ({2} {3})* {1})? "]")"
                                                  R"( | "{{" {1} ({4} ({2} {4})* {1})? "}}")",
                                                  scalar, space(), comma(), inner, member));
    });
}

std::string JsonText::constant(const OrderedJson& value) {
    grammar_.count_steps(1);
    if (value.is_string()) return gbnf_literal(quoted(value));
    if (value.is_primitive() || value.empty()) return gbnf_literal(dump_ordered_json(value));
    std::string items;
    for (const auto& item : value.items()) {
        if (!items.empty()) items += comma() + ' ';
        if (value.is_object()) items += fmt::format("{} {} {} ", key_start(), key_rest(item.key()), colon());
        items += constant(item.value()) + ' ';
    }
    const std::string_view brackets = value.is_object() ? "{}" : "[]";
    return grammar_.rule("constant",
                         fmt::format(R"("{0}" {1} {2}{1} "{3}")", brackets[0], space(), items, brackets[1]));
}

std::string JsonText::one_of(std::span<const OrderedJson* const> values) {
    std::vector<std::string> scalars;
    std::vector<Gbnf::Sequence> options;
    for (const OrderedJson* value : values) {
        if (value->is_structured()) {
            options.push_back({constant(*value)});
        } else {
            scalars.push_back(value->is_string() ? quoted(*value) : dump_ordered_json(*value));
        }
    }
    if (!scalars.empty()) options.push_back({grammar_.one_of_texts(scalars)});
    return grammar_.one_of(std::move(options));
}

}  // namespace inspan
