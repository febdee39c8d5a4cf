#include "server/prompter.h"

#include <bitset>

#include "base/log.h"
#include "server/api_error.h"

namespace inspan {
namespace {

constexpr const char* chatml =
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content "
    "}}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n{{ '' }}";

ApiError too_long(const std::string& tokens, int64_t context, const std::string& field) {
    return {400,
            fmt::format(
                "the prompt has {} tokens, which leaves no room for an answer in the maximum context length "
                "of {}; shorten it, or start the server with a larger --context",
                tokens, context),
            "context_length_exceeded", field};
}

}  // namespace

Prompter::Prompter(const ModelFile& model, const std::string& chat_template, int64_t context)
    : tokenizer_(model),
      context_(context),
      has_slots_(model.spec().state.has_slots()),
      pieces_(model.spec().vocabulary),
      stop_tokens_(tokenizer_.stop_tokens()) {
    std::bitset<256> single_bytes;
    for (Token token = 0; token < std::ssize(pieces_); ++token) {
        pieces_[token] = tokenizer_.piece(token);
        longest_token_ = std::max(longest_token_, std::ssize(tokenizer_.spelling(token)));
        if (pieces_[token].size() == 1) single_bytes.set(static_cast<unsigned char>(pieces_[token][0]));
    }
    for (const Token token : stop_tokens_) pieces_[token].clear();
    // Some vocabularies leave out control characters and bytes that UTF-8 never uses.
    can_write_json_ = true;
    for (int byte = ' '; byte < 0xC0; ++byte)
        can_write_json_ = can_write_json_ && (single_bytes[byte] || byte == 0x7F);

    std::string source =
        chat_template.empty() ? model.metadata().text("tokenizer.chat_template", "") : chat_template;
    if (source.empty()) {
        note("the model has no chat template, so chats use ChatML; --chat-template gives another");
        source = chatml;
    }
    try {
        template_.emplace(source, tokenizer_.start_text(), tokenizer_.end_text());
    } catch (const Error& error) {
        throw bad_input("{}. --chat-template gives another", error.what());
    }
}

std::string Prompter::render(std::span<const ChatMessage> messages, const Json& variables) const {
    if (std::ssize(messages) >= context_)
        throw too_long(fmt::format("at least {}", messages.size()), context_, "messages");
    return template_->render(messages, variables);
}

std::vector<Token> Prompter::encode(std::string_view text, bool add_start, const std::string& field) const {
    if (longest_token_ == 0)
        throw ApiError(400, "this model has no tokenizer, so it takes only token ids, at /v1/completions", "",
                       field);
    if (const int64_t least = std::ssize(text) / longest_token_; least >= context_)
        throw too_long(fmt::format("at least {}", least), context_, field);
    std::vector<Token> tokens = tokenizer_.encode(text, add_start);
    check_length(std::ssize(tokens), field);
    return tokens;
}

void Prompter::check_length(int64_t tokens, const std::string& field) const {
    if (tokens == 0) throw ApiError(400, "the prompt is empty", "", field);
    if (tokens >= context_) throw too_long(std::to_string(tokens), context_, field);
}

}  // namespace inspan
