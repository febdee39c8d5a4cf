// Turns a conversation into a prompt with the model's own chat template.
#pragma once

#include <span>
#include <string>

#include "base/json.h"
#include "chat/jinja/parser.h"

namespace inspan {

struct ChatMessage {
    std::string role;
    std::string content;
    std::vector<std::pair<std::string, std::string>> extras;  // further fields, such as "name"
};

class ChatTemplate {
public:
    // The last two are the spellings of the model's start and end tokens.
    ChatTemplate(std::string_view source, std::string start_text, std::string end_text);

    // Ends with the opening of the assistant's turn, and holds the start token if the model wants one.
    // `variables` is an object of further ones for the template, such as "enable_thinking".
    std::string render(std::span<const ChatMessage> messages, const Json& variables = {}) const;

private:
    jinja::Node root_;
    std::string start_text_;
    std::string end_text_;
};

}  // namespace inspan
