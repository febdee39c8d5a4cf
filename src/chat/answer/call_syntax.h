// The ways in which models write tool calls, as data.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "grammar/json_schema.h"

namespace inspan {

// Arguments as a series of tags, in which strings have no quotes or escapes:
//     { open KEY before_* padding VALUE padding close } end
// `open` and `end` begin with <.
struct ParameterTags {
    std::string open;
    std::string before_string;  // a pattern
    std::string before_other;   // a pattern; if it is the same, the schema tells a value's type
    std::string close;
    std::string end;
    std::string padding;

    // A string may hold `close`, which ends it only before one of these and then `open` or `end`.
    static constexpr std::array<const char*, 3> gaps{"", "\n", "\n\n"};
};

// Calls are written as
//     opening NAME after_name ARGUMENTS tail { between NAME after_name ARGUMENTS tail } close
// in the patterns of fixed_text.h. Of a list, all are read and the first is written.
struct CallSyntax {
    struct Opening {
        std::string marker;  // plain text, which commits the model to a call
        std::string rest;
    };

    enum class Place {
        anywhere,
        content_start,  // for markers that ordinary text may hold
        header,         // of a Harmony message
    };

    std::string name;
    // A template has this syntax if its source holds all of `signs`, and none of `counter_signs`.
    std::vector<std::string> signs;
    std::vector<std::string> counter_signs;

    Place place = Place::anywhere;
    std::vector<Opening> openings;
    std::vector<std::string> after_name{""};
    std::vector<std::string> tail{""};
    std::string between;  // empty if an answer holds one call at most
    std::string close;

    std::optional<ParameterTags> parameters;  // if there are none, the arguments are an object in this style:
    JsonStyle style;
    bool sorts_keys = false;

    std::vector<std::string> markers() const;
    // Whether this is part of its fixed text.
    bool spells(std::string_view text) const;
};

// Null if the template shows none.
const CallSyntax* recognize_call_syntax(std::string_view template_source);

}  // namespace inspan
