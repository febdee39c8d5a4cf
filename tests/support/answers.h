// Reads whole answers, and small chat templates for each syntax of tool calls.
#pragma once

#include <map>

#include "chat/answer/answer_syntax.h"

namespace inspan::test {

struct ReadCall {
    std::string name;
    std::string arguments;
    bool is_whole = false;
    bool operator==(const ReadCall&) const = default;
};

struct ReadAnswer {
    std::string reasoning;
    std::string content;
    std::vector<ReadCall> calls;
    std::string stop;
    bool operator==(const ReadAnswer&) const = default;
};
std::ostream& operator<<(std::ostream& stream, const ReadAnswer& answer);

// Seed 0 gives the text in one piece, 1 byte by byte, and others cut it at random. It checks each event's
// offset.
ReadAnswer read_answer(AnswerParser parser, std::string_view text, uint64_t seed = 0);

// Whether sampling could give this text and then end.
bool constraint_admits(const Constraint& constraint, std::string_view text);

// By the name of their syntax. They end a turn with </s>.
const std::map<std::string, std::string>& call_templates();

}  // namespace inspan::test
