#include "server/boundaries.h"

#include "base/error.h"

namespace inspan {
namespace {

// Other text after a boundary may join the tokens just before it.
constexpr int64_t margin_tokens = 2;
// A snapshot so soon after another saves less than it costs.
constexpr int64_t least_gap_tokens = 32;
constexpr size_t longest_marker_start = 8;

// The bytes, in whole characters, that the chat has in common with another. Asking the template itself also
// covers those that drop old reasoning, or move the system prompt into the last message.
size_t common_bytes(const ChatTemplate& chat_template, const std::string& text, const Conversation& other) {
    MarkedText other_text;
    try {
        other_text = chat_template.render(other);
    } catch (const Error&) {
        return 0;
    }
    size_t bytes = std::ranges::mismatch(text, other_text.bytes()).in1 - text.begin();
    // Two markers may begin alike, as <think> and <tool_call> do. That must not move the boundary.
    const std::string_view tail = std::string_view(text).substr(bytes - std::min(bytes, longest_marker_start),
                                                                std::min(bytes, longest_marker_start));
    if (const size_t last = tail.find_last_of("<>[]");
        last != tail.npos && (tail[last] == '<' || tail[last] == '['))
        bytes -= tail.size() - last;
    while (bytes > 0 && bytes < text.size() && (text[bytes] & 0xC0) == 0x80) --bytes;
    return bytes;
}

// Only the shorter side is encoded again. The count is exact, so that a later prompt names the same boundary.
int64_t tokens_within(const Tokenizer& tokenizer, const RenderedChat& chat, size_t bytes) {
    const size_t start = 2 * bytes < chat.text.size() ? 0 : tokenizer.last_special(chat.text, bytes);
    const std::span<const Token> rest =
        start == 0 ? chat.tokens
                   : chat.tokens.last(std::min(chat.tokens.size(),
                                               tokenizer.encode(chat.text.substr(start), false).size()));
    const std::vector<Token> shared = tokenizer.encode(chat.text.substr(start, bytes - start), false);
    return std::ssize(chat.tokens) - (rest.end() - std::ranges::mismatch(rest, shared).in1);
}

}  // namespace

std::vector<int64_t> find_boundaries(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                                     const RenderedChat& chat) {
    Conversation other = chat.conversation;
    other.continues_last = false;
    other.opens_turn = true;
    std::vector<int64_t> boundaries;
    const auto add_parting = [&](auto kept_end, std::initializer_list<ChatMessage> more, int64_t gap) {
        other.messages.assign(chat.conversation.messages.begin(), kept_end);
        other.messages.insert(other.messages.end(), more);
        const size_t bytes = common_bytes(chat_template, chat.text.bytes(), other);
        const int64_t position = tokens_within(tokenizer, chat, bytes) - margin_tokens;
        if (position > (boundaries.empty() ? 0 : boundaries.back() + gap)) boundaries.push_back(position);
    };
    const std::vector<ChatMessage>& messages = chat.conversation.messages;
    const ChatMessage question{"user", "~"};
    add_parting(std::ranges::find(messages, question.role, &ChatMessage::role), {question}, 0);
    const auto history_end = messages.end() - (chat.conversation.continues_last && !messages.empty() ? 1 : 0);
    add_parting(history_end, {{"assistant", "~"}, question}, 0);
    if (!other.tools.empty()) {
        const ToolCall call{"~", other.tools.front().name, "{}"};
        add_parting(
            history_end,
            {{.role = "assistant", .calls = {call}}, {.role = "tool", .content = "~", .call_id = call.id}},
            least_gap_tokens);
    }
    return boundaries;
}

}  // namespace inspan
