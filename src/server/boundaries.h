// Finds where later prompts will part from a chat's prompt, which is where its state is worth a snapshot.
#pragma once

#include "chat/chat.h"
#include "text/tokenizer.h"

namespace inspan {

// A chat as the template rendered it, and the tokens of that.
struct RenderedChat {
    std::span<const ChatMessage> messages;
    const Json& variables;
    std::string_view text;
    std::span<const Token> tokens;
};

// Rising positions, as Job::boundaries takes them: the end of what other chats with this system prompt share,
// and the end of what the chat's next turn shares. One that the template does not show is left out.
std::vector<int64_t> find_boundaries(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                                     const RenderedChat& chat);

}  // namespace inspan
