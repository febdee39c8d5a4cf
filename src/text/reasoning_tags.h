// How each family of models marks off its reasoning from its answer.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "text/json_prefix.h"

namespace inspan {

struct ReasoningTags {
    std::string_view start;
    std::string_view end;
    // gpt-oss writes a series of messages, each with a header that names its channel and ends in this.
    std::string_view header_end;
};

constexpr std::array<ReasoningTags, 4> reasoning_tags{{
    {reasoning_start, reasoning_end},
    {"[THINK]", "[/THINK]"},
    {"<|channel>thought", "<channel|>"},
    {"<|channel|>", "<|end|>", "<|message|>"},
}};

// Whether a token begins one of the tags. Phi ends its turns with <|end|>, so ask only about those that do
// not.
constexpr bool is_reasoning_token(std::string_view spelling) {
    return spelling.size() > 1 && std::ranges::any_of(reasoning_tags, [&](const ReasoningTags& tags) {
               return tags.start.starts_with(spelling) || spelling == tags.end || spelling == tags.header_end;
           });
}

}  // namespace inspan
