// Turns the bytes of an answer, as they come, into the text that a client may see.
#pragma once

#include <string>
#include <vector>

#include "text/reasoning_tags.h"
#include "text/tokenizer.h"

namespace inspan {

enum class Reasoning {
    ignored,   // tags are text like any other
    possible,  // the answer may open with any of reasoning_tags
    opened,    // the prompt has opened <think>
};

// Whether a prompt ends inside <think>.
bool opens_reasoning(std::string_view prompt);

// What must follow a prompt for the answer to come at once. Only gpt-oss needs anything.
std::string_view direct_answer_opening(std::string_view prompt);

// However the bytes are divided, the parts add up to the same text. No part splits a UTF-8 character, or
// holds any of a tag or a stop string. Stop strings do not apply to the reasoning.
class AnswerText {
public:
    struct Part {
        std::string reasoning;
        std::string content;
    };

    AnswerText(Reasoning reasoning, std::vector<std::string> stops);

    // `last` releases all that was held back in case it began a tag or a stop string.
    Part add(std::string_view piece, bool last);

    bool has_stopped() const { return stopped_; }
    // How many of the latest bytes are held back, or were cut off by a stop string.
    size_t withheld() const { return held_.size() + characters_.withheld(); }

private:
    enum class State { opening, header, reasoning, content };

    void read_opening(bool last);
    void read_header(bool last);
    std::string take_reasoning(bool last);
    std::string take_content(bool last);
    void skip_spaces();
    std::string take(size_t bytes);

    std::vector<std::string> stops_;
    State state_;
    bool opened_;
    ReasoningTags tags_ = reasoning_tags.front();
    bool skips_spaces_ = false;
    bool stopped_ = false;
    TextStream characters_;
    std::string held_;
};

}  // namespace inspan
