#include "server/boundaries.h"

#include "base/error.h"

namespace inspan {
namespace {

// Other text after a boundary may join the tokens just before it.
constexpr int64_t margin_tokens = 2;

// The bytes, in whole characters, that the chat has in common with another. Asking the template itself also
// covers those that drop old reasoning, or move the system prompt into the last message.
size_t common_bytes(const ChatTemplate& chat_template, const RenderedChat& chat,
                    std::span<const ChatMessage> other) {
    std::string text;
    try {
        text = chat_template.render(other, chat.variables);
    } catch (const Error&) {
        return 0;
    }
    size_t bytes = std::ranges::mismatch(chat.text, text).in1 - chat.text.begin();
    while (bytes > 0 && bytes < chat.text.size() && (chat.text[bytes] & 0xC0) == 0x80) --bytes;
    return bytes;
}

}  // namespace

std::vector<int64_t> find_boundaries(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                                     const RenderedChat& chat) {
    const ChatMessage question{"user", "~"};
    std::vector<ChatMessage> other_chat(chat.messages.begin(),
                                        std::ranges::find(chat.messages, question.role, &ChatMessage::role));
    other_chat.push_back(question);
    std::vector<ChatMessage> next_turn(chat.messages.begin(), chat.messages.end());
    next_turn.insert(next_turn.end(), {{"assistant", "~"}, question});

    std::vector<int64_t> boundaries;
    for (const std::vector<ChatMessage>* other : {&other_chat, &next_turn}) {
        const size_t bytes = common_bytes(chat_template, chat, *other);
        // Only the shorter side is encoded again. An error of a token is within the margin.
        const int64_t tokens =
            2 * bytes < chat.text.size()
                ? std::ranges::mismatch(chat.tokens, tokenizer.encode(chat.text.substr(0, bytes), false))
                          .in1 -
                      chat.tokens.begin()
                : std::ssize(chat.tokens) - std::ssize(tokenizer.encode(chat.text.substr(bytes), false));
        if (tokens - margin_tokens > (boundaries.empty() ? 0 : boundaries.back()))
            boundaries.push_back(tokens - margin_tokens);
    }
    return boundaries;
}

}  // namespace inspan
