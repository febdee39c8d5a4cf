// A chat, as every dialect of the API is translated to it and as chat templates take it.
#pragma once

#include <string>
#include <vector>

#include "base/ordered_json.h"

namespace inspan {

struct Tool {
    std::string name;
    std::string description;
    OrderedJson parameters;  // a JSON schema; null if the tool takes none
    bool strict = false;     // a keyword that cannot be enforced is an error
};

struct ToolCall {
    std::string id;
    std::string name;
    std::string arguments;  // the text of a JSON object, though a client's history may hold any text
};

struct ChatMessage {
    std::string role;  // system, user, assistant or tool
    std::string content;
    std::string reasoning;
    std::vector<ToolCall> calls;
    std::string call_id;  // of the call that a tool's message answers
    std::string name;
};

struct Conversation {
    std::vector<ChatMessage> messages;
    std::vector<Tool> tools;
    OrderedJson variables;  // null, or an object of further ones for the template, such as "enable_thinking"
    bool continues_last = false;  // the answer goes on from the last message's content, and opens no turn
    bool opens_turn = true;       // otherwise even a closed last message is followed by no opening
};

}  // namespace inspan
