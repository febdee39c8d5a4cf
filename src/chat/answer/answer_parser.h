// Parts the bytes of an answer, as they come, into reasoning, content and tool calls.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace inspan {

struct AnswerEvent {
    enum class Kind {
        reasoning,
        content,
        call,       // begins a call; the text is the tool's whole name
        arguments,  // of the latest call; together they are the text of a JSON object
        call_end,   // the latest call is whole; one that was cut off has none
    };

    Kind kind;
    std::string text;
    size_t offset = 0;  // where reasoning or content begins, among all the bytes of the answer
};

struct AnswerLayout;
struct AnswerRules;

// However the bytes are divided, the events add up to the same answer. No event splits a UTF-8 character, or
// holds any of a marker or a stop string. No text makes it throw.
class AnswerParser {
public:
    // All is content, as for /v1/completions. AnswerSyntax makes the parsers of chats.
    explicit AnswerParser(std::vector<std::string> stops);
    AnswerParser(const AnswerLayout& layout, const AnswerRules& rules);
    AnswerParser(AnswerParser&&) noexcept;
    AnswerParser& operator=(AnswerParser&&) noexcept;
    ~AnswerParser();

    // `last` releases all that was held back in case it began a marker or a stop string.
    std::vector<AnswerEvent> add(std::string_view piece, bool last);

    // The stop string that has ended the answer; empty if none has.
    std::string_view stop() const;

private:
    class State;
    std::unique_ptr<State> state_;
};

}  // namespace inspan
