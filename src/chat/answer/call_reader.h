// Reads a series of tool calls as its text comes.
#pragma once

#include "chat/answer/answer_parser.h"
#include "chat/answer/call_syntax.h"
#include "chat/answer/fixed_text.h"
#include "chat/answer/json_reader.h"
#include "chat/answer/value_types.h"
#include "chat/conversation.h"

namespace inspan {

constexpr size_t max_parameter_name_size = 256;

class CallReader {
public:
    enum class Progress { needs_more, done, malformed };

    CallReader(const CallSyntax& syntax, std::span<const Tool> tools);

    // Whether the text begins with a call, as far as the whole name of a tool.
    TextFit opens(std::string_view text) const { return opening(text).match.fit; }

    // Takes what it can from `text`, which at first, and again after `done`, must open a call.
    Progress read(std::string_view& text, std::vector<AnswerEvent>& events);

private:
    enum class Place { opening, object, parameter, string, other, close, tail, after_call, done };

    struct KnownTool {
        std::string name;
        ParameterTypes types;
    };
    struct Head {
        TextMatch match;
        const KnownTool* tool = nullptr;
    };

    Head opening(std::string_view text) const;
    Head named(TextMatch before) const;

    // Each reads from the start of the text, and says how far it came, and whether it can go on.
    TextMatch step(std::string_view text);
    TextMatch begin_call(const Head& head, std::string_view text);
    TextMatch read_json(std::string_view text);
    TextMatch read_key(std::string_view text);
    TextMatch read_string(std::string_view text);
    TextMatch read_tail(std::string_view text);
    TextMatch read_after_call(std::string_view text);
    TextMatch pass(std::string_view text, TextMatch match, Place next);

    void begin_value(std::string_view key, bool fits_string, bool fits_other);
    void add_to_string(std::string_view text, bool is_whole);

    const CallSyntax& syntax_;
    std::vector<KnownTool> tools_;
    std::vector<std::string> string_ends_;

    Place place_ = Place::opening;
    const KnownTool* tool_ = nullptr;
    std::vector<AnswerEvent>* events_ = nullptr;  // during read()
    std::string arguments_;
    JsonReader json_;

    JsonTypes other_types_ = 0;  // that the string may yet turn out to have
    std::string undecided_;
    bool is_padded_ = false;  // the string's padding may be still to come
};

}  // namespace inspan
