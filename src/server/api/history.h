// Gathers messages from the dialects that send a turn as several blocks or items.
#pragma once

#include "chat/conversation.h"

namespace inspan {

// Stands in for an image or a file that a tool returned. An agent sends its whole history with each request,
// so a refusal would end the session.
constexpr std::string_view unreadable_note =
    "[An image or a file is left out here. You can read only text: tell the user if you needed it.]";

// The last message if it has this role, or else a new one.
inline ChatMessage& turn_of(const std::string& role, std::vector<ChatMessage>& messages) {
    if (messages.empty() || messages.back().role != role) messages.push_back({role});
    return messages.back();
}

inline void append_line(std::string& text, std::string_view more) {
    text.append(text.empty() || more.empty() ? "" : "\n").append(more);
}

}  // namespace inspan
