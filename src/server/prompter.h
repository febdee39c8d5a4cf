// What the server knows of a model's text: its tokenizer, its chat template and its limits.
#pragma once

#include "server/boundaries.h"
#include "text/sampler.h"
#include "text/tokenizer.h"

namespace inspan {

// Any thread may use it. Bad input gives an ApiError or an Error.
class Prompter {
public:
    // An empty `chat_template` stands for the model's own.
    Prompter(const ModelFile& model, const std::string& chat_template, int64_t context);

    std::string render(std::span<const ChatMessage> messages, const Json& variables) const;
    // Refuses a text that cannot fit the context without reading it. `field` is named in errors.
    std::vector<Token> encode(std::string_view text, bool add_start, const std::string& field) const;
    std::vector<int64_t> boundaries(const RenderedChat& chat) const {
        return has_slots_ ? find_boundaries(*template_, tokenizer_, chat) : std::vector<int64_t>();
    }
    // Throws unless the prompt leaves room for an answer.
    void check_length(int64_t tokens, const std::string& field) const;

    int64_t context() const { return context_; }
    const Pieces& pieces() const { return pieces_; }
    const std::vector<Token>& stop_tokens() const { return stop_tokens_; }
    // Whether every byte has a token, so that any JSON can be finished.
    bool can_write_json() const { return can_write_json_; }

private:
    Tokenizer tokenizer_;
    int64_t context_;
    bool has_slots_;  // pages can resume anywhere
    std::optional<ChatTemplate> template_;
    Pieces pieces_;
    std::vector<Token> stop_tokens_;
    int64_t longest_token_ = 0;  // in bytes
    bool can_write_json_ = false;
};

}  // namespace inspan
