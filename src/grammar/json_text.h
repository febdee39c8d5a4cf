// Rules for how JSON is written, whatever its schema.
#pragma once

#include "base/ordered_json.h"
#include "grammar/gbnf.h"

namespace inspan {

// How values are spelt. Gemma 4 has its own mark around strings, inside which nothing is escaped, and leaves
// keys bare.
struct JsonStyle {
    std::string quote = "\"";
    bool bare_keys = false;
};

// What follows a string that has no quotes. A free string may do without the padding.
struct StringEnd {
    std::string_view mark;
    std::string_view padding;
};

// Each function gives an expression, which is empty if nothing fits.
class JsonText {
public:
    JsonText(Gbnf& grammar, JsonStyle style) : grammar_(grammar), style_(std::move(style)) {}

    // What may stand between two marks or values.
    std::string space();
    std::string comma() { return grammar_.rule("comma", space() + R"( "," )" + space()); }
    std::string colon() { return grammar_.rule("colon", space() + R"( ":" )" + space()); }

    std::string integer();
    std::string number();
    // Those with a language throw Inexpressible.
    std::string string(int64_t least = 0, int64_t most = unbounded);
    std::string string(Languages& languages, Language content);
    std::string bare_string_through(Languages& languages, Language content, StringEnd end);
    // A named key in two parts, of which the first is the same for all.
    std::string key_start() const;
    std::string key_rest(std::string_view name) const;
    std::string key(Languages& languages, Language name);

    // Any value that lies inside that many brackets.
    std::string any_value(int depth = 1);
    std::string any_key();
    std::string one_of(std::span<const OrderedJson* const> values);

    // Tells the rules of one style from another's, for Gbnf::once.
    std::string style_key() const { return style_.quote + (style_.bare_keys ? " bare " : " quoted "); }
    const std::string& quote() const { return style_.quote; }
    bool escapes() const { return style_.quote == "\""; }

private:
    std::string quoted(const std::string& text) const;
    std::string constant(const OrderedJson& value);

    Gbnf& grammar_;
    const JsonStyle style_;
};

}  // namespace inspan
