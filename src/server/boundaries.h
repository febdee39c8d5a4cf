// Finds where later prompts will part from a chat's prompt, which is where its state is worth a snapshot.
#pragma once

#include "chat/chat.h"
#include "text/tokenizer.h"

namespace inspan {

// A chat as the template rendered it, and the tokens of that.
struct RenderedChat {
    const Conversation& conversation;
    const MarkedText& text;
    std::span<const Token> tokens;
};

// Rising positions, as Job::boundaries takes them. They are the ends of what the prompt shares with other
// chats of this system prompt and these tools, with the chat's next question, and with the result of its next
// call. One that the template does not show is left out.
std::vector<int64_t> find_boundaries(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                                     const RenderedChat& chat);

}  // namespace inspan
