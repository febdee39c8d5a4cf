// What the server knows of a model's text: its tokenizer, its chat template and its limits.
#pragma once

#include <atomic>

#include "server/boundaries.h"
#include "text/sampler.h"
#include "text/tokenizer.h"

namespace inspan {

struct ChatPrompt {
    std::string text;  // as AnswerSyntax takes it
    std::vector<Token> tokens;
    std::vector<int64_t> boundaries;  // as Request takes them
};

// Any thread may use it. Bad input gives an ApiError or an Error. `field` is named in errors.
class Prompter {
public:
    // The limit on text that need not fit the context.
    static constexpr Bytes most_counted_bytes = 4 * mebibyte;

    // An empty `chat_template` stands for the model's own. With `parses_special`, a special token's spelling
    // in a conversation becomes that token.
    Prompter(const ModelFile& model, const std::string& chat_template, int64_t context,
             bool parses_special = false);

    // These two refuse a prompt that leaves no room for an answer, and one far too long without reading it.
    // A chat's prompt ends with AnswerSyntax::opening.
    ChatPrompt prompt(const Conversation& conversation, const AnswerRules& rules,
                      const std::string& field = "messages") const;
    std::vector<Token> encode(std::string_view text, bool add_start, const std::string& field) const;
    // Throws unless the prompt leaves room for an answer.
    void check_length(int64_t tokens, const std::string& field) const;

    // The same tokens, whether or not they fit the context.
    std::vector<Token> tokenize(const Conversation& conversation, const AnswerRules& rules,
                                const std::string& field = "messages") const;
    std::vector<Token> tokenize(const MarkedText& text, bool add_start, const std::string& field) const;
    // The reverse of that, with special tokens spelt out. Each token must be below pieces().size().
    std::string detokenize(std::span<const Token> tokens) const;

    const AnswerSyntax& syntax() const { return (tool_template_ ? tool_template_ : template_)->syntax(); }
    int64_t context() const { return context_; }
    // To what a replica has room for. It never grows again.
    void limit_context(int64_t context) {
        for (int64_t before = context_;
             context < before && !context_.compare_exchange_weak(before, context);) {
        }
    }
    // Control tokens have no piece, unless they are markers of the syntax. Stop tokens never have one.
    const Pieces& pieces() const { return pieces_; }
    // For text with no template, which has no calls: only the markers of reasoning have one.
    const Pieces& text_pieces() const { return text_pieces_; }
    const std::vector<Token>& stop_tokens() const { return stop_tokens_; }

private:
    const ChatTemplate& template_for(const Conversation& conversation) const;
    MarkedText render(const Conversation& conversation, const AnswerRules& rules) const;
    std::vector<Token> fitting_tokens(const MarkedText& text, bool add_start, const std::string& field) const;
    void require_tokenizer(const std::string& field) const;

    Tokenizer tokenizer_;
    std::atomic<int64_t> context_;
    bool parses_special_;
    bool has_slots_;  // pages can resume anywhere
    std::optional<ChatTemplate> template_;
    std::optional<ChatTemplate> tool_template_;  // if the model has another one for chats with tools
    Pieces pieces_;
    Pieces text_pieces_;
    std::vector<Token> stop_tokens_;
    int64_t longest_token_ = 0;  // in bytes
};

}  // namespace inspan
