// One choice's answer, as a list of parts that grows, and the steps by which it does.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/sampler.h"

namespace inspan {

struct AnswerPart {
    enum class Kind { reasoning, content, call };

    Kind kind;
    std::string text;      // of a call: its arguments, which are a JSON object once it is whole
    std::string name;      // of the tool
    std::string id;        // of the call: 9 letters and digits, which every template takes back
    bool is_whole = true;  // false for a call that is under way, or was cut off
};

enum class Ending {
    end_of_turn,
    stop_string,
    tool_calls,  // there are calls, and all are whole
    length,      // max_tokens, the context, or anything else that cut a call off
};

struct ScoredToken {
    std::vector<TokenLogit> logprobs;  // as in Choice
    size_t offset;                     // of its start, in characters
};

struct Answer {
    std::vector<AnswerPart> parts;
    std::optional<Ending> ending;
    std::string stop_string;                               // the one that ended it
    std::vector<ScoredToken> scored;                       // of the content alone
    std::vector<std::vector<TokenLogit>> prompt_logprobs;  // from its second token
};

// Each part begins, grows by texts that are never empty, and ends before the next begins or the answer ends.
// So does a call that is cut off.
struct PartEvent {
    enum class Kind { begin, text, end };

    Kind kind;
    size_t part;
    std::string text;
};

// What an answer has gained. The Answer holds all of it already, and has its ending only with the last.
struct Delta {
    size_t choice = 0;
    std::vector<PartEvent> events;
    std::vector<ScoredToken> scored;
};

// Random letters and digits.
std::string random_id(size_t length);
// Of UTF-8.
size_t count_characters(std::string_view text);

}  // namespace inspan
