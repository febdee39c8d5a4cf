// Which parts an answer may have, and in which it begins. Its parser and its grammar both follow this.
#pragma once

#include <array>

#include "chat/answer/call_syntax.h"

namespace inspan {

// How a family of models marks off its reasoning.
struct ReasoningTags {
    std::string_view start;
    std::string_view end;
    // Harmony is a series of messages, each with a header that names its channel and ends in this.
    std::string_view header_end;
};

inline constexpr std::array<ReasoningTags, 4> known_reasoning_tags{{
    {"<think>", "</think>"},
    {"[THINK]", "[/THINK]"},
    {"<|channel>thought", "<channel|>"},
    {"<|channel|>", "<|end|>", "<|message|>"},
}};

inline constexpr const ReasoningTags& harmony_tags = known_reasoning_tags.back();
constexpr std::string_view harmony_turn = "<|start|>assistant";
constexpr std::string_view harmony_final = "<|channel|>final<|message|>";

struct AnswerLayout {
    enum class Start {
        undecided,  // the answer may open with reasoning
        reasoning,  // the prompt has opened it
        content,
    };

    Start start = Start::content;
    // Those that the prompt has opened, or that the model is expected to open. Null if there are none.
    const ReasoningTags* tags = nullptr;
    bool is_continued = false;  // the prompt ends in the middle of a text, so spaces at the start count
    const CallSyntax* calls = nullptr;  // null if the request has no tools
    // A schema or a grammar shapes the content, so markers inside it are text.
    bool is_shaped = false;
};

}  // namespace inspan
