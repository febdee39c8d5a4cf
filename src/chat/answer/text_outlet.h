// Passes on the reasoning or the content of an answer, without stop strings or the spaces next to markers.
#pragma once

#include "chat/answer/answer_parser.h"

namespace inspan {

class TextOutlet {
public:
    // What follows the text that is added.
    enum class Next { unknown, marker, nothing };

    // With `trims`, spaces are held back until it is known that no marker follows them.
    TextOutlet(AnswerEvent::Kind kind, std::vector<std::string> stops, bool trims);

    // Drops the spaces that come next.
    void skip_spaces() { skips_spaces_ = true; }
    // The text ends at the offset `end` of the answer.
    void add(std::string_view text, size_t end, Next next, std::vector<AnswerEvent>& events);

    bool holds_stop(std::string_view text) const;
    std::string_view stop() const { return stop_; }

private:
    size_t safe_size(Next next);

    AnswerEvent::Kind kind_;
    std::vector<std::string> stops_;
    bool trims_;
    bool skips_spaces_ = false;
    std::string spaces_;  // come just before `held_`
    std::string held_;    // may begin a stop string
    std::string stop_;
};

}  // namespace inspan
