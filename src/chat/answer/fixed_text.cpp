#include "chat/answer/fixed_text.h"

#include <algorithm>
#include <cctype>
#include <vector>

#include "base/error.h"

namespace inspan {
namespace {

// These bound what a reader looks at twice, and how long a model can put off what the grammar wants of it.
constexpr size_t max_spaces_read = 128;
constexpr size_t max_spaces_sampled = 20;
constexpr size_t max_id_size = 32;

bool stands_for_space(std::string_view pattern, size_t at) {
    if (pattern[at] == ' ') return at > 0 && (pattern[at - 1] == ',' || pattern[at - 1] == ':');
    return pattern[at] == '\n' || pattern[at] == '~';
}

TextMatch skip_run(std::string_view text, size_t least, size_t most, int (*belongs)(int)) {
    size_t size = 0;
    while (size < std::min(text.size(), most) && belongs(static_cast<unsigned char>(text[size])) != 0) ++size;
    return {text.substr(size), size == text.size() ? TextFit::so_far
                               : size < least      ? TextFit::no
                                                   : TextFit::yes};
}

}  // namespace

TextMatch TextMatch::text(std::string_view expected) const {
    if (fit != TextFit::yes) return *this;
    if (rest.starts_with(expected)) return {rest.substr(expected.size())};
    return {rest, expected.starts_with(rest) ? TextFit::so_far : TextFit::no};
}

TextMatch TextMatch::pattern(std::string_view expected) const {
    TextMatch match = *this;
    for (size_t at = 0; at < expected.size() && match.fit == TextFit::yes; ++at) {
        if (stands_for_space(expected, at)) {
            match = skip_run(match.rest, 0, max_spaces_read, [](int byte) { return std::isspace(byte); });
        } else if (expected[at] == '#') {
            match = skip_run(match.rest, 1, max_id_size, [](int byte) { return std::isalnum(byte); });
        } else {
            match = match.text(expected.substr(at, 1));
        }
    }
    return match;
}

TextMatch TextMatch::any(std::span<const std::string> patterns) const {
    TextMatch best{rest, TextFit::no};
    for (const std::string& each : patterns)
        if (const TextMatch match = pattern(each); match.fit > best.fit) best = match;
    return best;
}

FoundMarker find_marker(std::string_view text, std::span<const std::string> markers, bool is_last) {
    for (size_t at = 0; at < text.size(); ++at) {
        bool may_come = false;
        for (const std::string& marker : markers) {
            if (marker[0] != text[at]) continue;
            const TextFit fit = TextMatch{text.substr(at)}.text(marker).fit;
            if (fit == TextFit::yes) return {at, marker};
            may_come = may_come || fit == TextFit::so_far;
        }
        if (may_come && !is_last) return {at};
    }
    return {text.size()};
}

std::string write_pattern(std::string_view pattern, std::string_view id) {
    std::string text;
    for (const char& each : pattern)
        if (each != '~') text += each == '#' ? id : std::string_view(&each, 1);
    return text;
}

std::string pattern_grammar(Gbnf& grammar, std::string_view pattern) {
    std::string expression;
    size_t from = 0;
    for (size_t at = 0; at < pattern.size(); ++at) {
        if (pattern[at] != '#' && !stands_for_space(pattern, at)) continue;
        if (at > from) expression += gbnf_literal(pattern.substr(from, at - from)) + " ";
        expression += pattern[at] == '#'
                          ? grammar.rule("id", fmt::format("[a-zA-Z0-9]{{1,{}}}", max_id_size))
                          : grammar.rule("gap", fmt::format(R"([ \t\r\n]{{0,{}}})", max_spaces_sampled));
        expression += " ";
        from = at + 1;
    }
    return expression + gbnf_literal(pattern.substr(from));
}

std::string pattern_grammar(Gbnf& grammar, std::span<const std::string> patterns) {
    std::vector<std::string> choices;
    for (const std::string& pattern : patterns) choices.push_back(pattern_grammar(grammar, pattern));
    return grammar.rule("fixed", fmt::to_string(fmt::join(choices, " | ")));
}

}  // namespace inspan
