// The fixed text between the names and arguments of calls, which can be read, written or made a grammar.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "grammar/gbnf.h"

namespace inspan {

// In a pattern, a newline, or a space after a comma or colon, stands for any white space or none. So does ~,
// which is written as nothing. # stands for a call's id. All else stands for itself.

constexpr std::string_view white_space = " \t\r\n";

enum class TextFit { no, so_far, yes };

// A place in a text whose end may be still to come. Each step does nothing unless all before it fitted.
struct TextMatch {
    std::string_view rest;
    TextFit fit = TextFit::yes;

    TextMatch text(std::string_view expected) const;
    TextMatch pattern(std::string_view expected) const;
    TextMatch any(std::span<const std::string> patterns) const;
};

// The first place where one of some markers stands, or may yet stand; else the end of the text.
struct FoundMarker {
    size_t at;
    std::string_view marker;  // empty unless it is whole
};
FoundMarker find_marker(std::string_view text, std::span<const std::string> markers, bool is_last);

std::string write_pattern(std::string_view pattern, std::string_view id = "");
// An expression for any one of them.
std::string pattern_grammar(Gbnf& grammar, std::span<const std::string> patterns);
std::string pattern_grammar(Gbnf& grammar, std::string_view pattern);

}  // namespace inspan
