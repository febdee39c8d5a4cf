// Text to tokens and back, by libllama's tokenizer wherever that is exact.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/batch.h"
#include "formats/model_file.h"
#include "text/special_tokens.h"

struct llama_model;
struct llama_vocab;

namespace inspan {

class BytePairEncoder;

class Tokenizer {
public:
    // Loads no weights. A model without a vocabulary decodes to nothing and refuses to encode.
    explicit Tokenizer(const ModelFile& model);

    // Special tokens are recognised, except in literal text. `add_start` adds the start token if the model
    // uses one.
    std::vector<Token> encode(const MarkedText& text, bool add_start) const;
    // Where the last special token before byte `end` begins, or 0. Text can be cut there with no change in
    // its tokens.
    size_t last_special(const MarkedText& text, size_t end) const;
    // The text that gave these tokens, with control tokens spelt out.
    std::string decode(std::span<const Token> tokens) const;
    // The token's bytes, which may be part of a character. Control tokens have none.
    std::string piece(Token token) const;

    // The tokens that end an answer.
    std::vector<Token> stop_tokens() const;
    // As chat templates spell them.
    std::string spelling(Token token) const;
    std::string start_text() const;
    std::string end_text() const;

private:
    std::vector<Token> encode_fragments(const MarkedText& text) const;
    std::vector<Token> tokenize(std::string_view text, bool add_start) const;
    bool ends_answer(Token token) const;

    std::unique_ptr<llama_model, void (*)(llama_model*)> model_;
    const llama_vocab* vocabulary_ = nullptr;
    std::shared_ptr<const BytePairEncoder> own_encoder_;
    SpecialTokens special_;
    bool adds_space_ = false;  // SentencePiece may put one before plain text
    bool names_start_ = false;
    Token html_tag_ = -1;  // Gemma 3's </s>, which libllama takes by its spelling for an end token
};

// Collects pieces, and releases them only as whole UTF-8 characters.
class TextStream {
public:
    // `last` also releases a character that will never be whole.
    std::string add(std::string_view piece, bool last = false);
    size_t withheld() const { return text_.size() - released_; }
    const std::string& text() const { return text_; }

private:
    std::string text_;
    size_t released_ = 0;
};

}  // namespace inspan
