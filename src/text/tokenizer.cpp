#include "text/tokenizer.h"

#include <llama.h>
#include <pthread.h>

#include <bit>
#include <cstring>
#include <future>

#include "base/error.h"
#include "formats/ggml_log.h"
#include "formats/gguf_vocabulary.h"
#include "text/byte_pair_encoder.h"
#include "text/reasoning_tags.h"

namespace inspan {
namespace {

// libllama cuts the text of some models, DeepSeek's among them, with std::regex. That recurses for each
// character of a match, so one long word would overflow an ordinary stack.
constexpr Bytes stack_per_byte = 2 * kibibyte;
constexpr Bytes max_word_bytes = 128 * kibibyte;

// The longest stretch that holds no space or line break between visible characters, and no punctuation
// after a letter. No match is much longer.
Bytes longest_word(std::string_view text) {
    Bytes longest = 0;
    size_t start = 0;
    for (size_t i = 1; i < text.size(); ++i) {
        const auto before = static_cast<unsigned char>(text[i - 1]);
        const auto byte = static_cast<unsigned char>(text[i]);
        // Unicode's other spaces begin with C2, E1, E2 or E3.
        const bool visible = std::isgraph(byte) != 0 || (byte > 0xC2 && (byte < 0xE1 || byte > 0xE3)) ||
                             (byte == 0xE1 && text.substr(i, 3) != "\u1680") ||
                             (byte == 0xE3 && text.substr(i, 3) != "\u3000");
        if ((std::isspace(before) != 0 && visible) || (std::isalnum(before) != 0 && std::ispunct(byte) != 0))
            start = i;
        longest = std::max<Bytes>(longest, i - start);
    }
    return longest;
}

std::vector<Token> on_stack_of(Bytes bytes, std::packaged_task<std::vector<Token>()> task) {
    std::future<std::vector<Token>> result = task.get_future();
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, bytes);
    const auto run = [](void* given) -> void* {
        (*static_cast<decltype(task)*>(given))();
        return nullptr;
    };
    pthread_t thread{};
    const int error = pthread_create(&thread, &attributes, run, &task);
    pthread_attr_destroy(&attributes);
    if (error != 0) throw failure("cannot start a thread for the tokenizer: {}", std::strerror(error));
    pthread_join(thread, nullptr);
    return result.get();
}

std::shared_ptr<const BytePairEncoder> own_encoder_for(const ModelFile& model,
                                                       const llama_vocab* vocabulary) {
    const auto rule =
        std::ranges::find(split_rules(), model.metadata().text("tokenizer.ggml.pre", ""), &SplitRule::name);
    if (rule == split_rules().end() || !rule->libllama_differs) return nullptr;
    constexpr int special_kinds =
        LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED | LLAMA_TOKEN_ATTR_UNKNOWN;
    std::vector<std::string_view> spellings;
    std::vector<Token> special;
    for (Token token = 0; token < llama_vocab_n_tokens(vocabulary); ++token) {
        spellings.emplace_back(llama_vocab_get_text(vocabulary, token));
        if ((llama_vocab_get_attr(vocabulary, token) & special_kinds) != 0) special.push_back(token);
    }
    return std::make_shared<const BytePairEncoder>(*rule, spellings, special, read_gguf_merges(model));
}

}  // namespace

Tokenizer::Tokenizer(const ModelFile& model) : model_(nullptr, llama_model_free) {
    if (!has_gguf_tokenizer(model.metadata())) return;
    check_gguf_vocabulary(model);
    llama_log_set(record_ggml_log, nullptr);
    // An empty list of devices keeps libllama from starting the GPU drivers in this process.
    ggml_backend_dev_t no_devices = nullptr;
    llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    params.use_mmap = false;
    params.devices = &no_devices;
    model_.reset(llama_model_load_from_file(model.path().c_str(), params));
    if (!model_)
        throw bad_input("{}: cannot load its tokenizer: {}", model.path().string(), take_ggml_error());
    vocabulary_ = llama_model_get_vocab(model_.get());
    const std::string kind = model.metadata().text("tokenizer.ggml.model");
    if (kind == "gpt2") own_encoder_ = own_encoder_for(model, vocabulary_);
    // For BPE, libllama's default is whatever token 11 is.
    names_start_ = kind == "llama" || model.metadata().has("tokenizer.ggml.bos_token_id");
    const std::vector<Token> stops = stop_tokens();
    const auto spelt = [&](Token token) { return spelling(token); };
    const auto tag = std::ranges::find(stops, "</s>", spelt);
    if (tag != stops.end() && end_text() != "</s>" && std::ranges::count(stops, "<end_of_turn>", spelt) > 0)
        html_tag_ = *tag;
}

bool Tokenizer::ends_answer(Token token) const {
    return llama_vocab_is_eog(vocabulary_, token) && token != html_tag_;
}

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_start) const {
    if (vocabulary_ == nullptr) throw bad_input("this model has no tokenizer, so it takes only --prompt-ids");
    if (own_encoder_) {
        std::vector<Token> tokens;
        if (add_start && names_start_ && llama_vocab_get_add_bos(vocabulary_))
            tokens.push_back(llama_vocab_bos(vocabulary_));
        own_encoder_->encode(text, tokens);
        return tokens;
    }
    const Bytes word = longest_word(text);
    if (word > max_word_bytes) {
        throw bad_input("the text has a word of {}, beyond the tokenizer's limit of {}", format_bytes(word),
                        format_bytes(max_word_bytes));
    }
    if (word < kibibyte) return tokenize(text, add_start);
    return on_stack_of(word * stack_per_byte + 8 * mebibyte,
                       std::packaged_task<std::vector<Token>()>([&] { return tokenize(text, add_start); }));
}

std::vector<Token> Tokenizer::tokenize(std::string_view text, bool add_start) const {
    std::vector<Token> tokens(text.size() / 2 + 8);
    try {
        for (;;) {
            const int count = llama_tokenize(vocabulary_, std::to_address(text.begin()), std::ssize(text),
                                             tokens.data(), std::ssize(tokens), add_start, true);
            tokens.resize(std::abs(count));
            if (count >= 0) return tokens;
        }
    } catch (const std::exception& error) {
        throw bad_input("the model's tokenizer cannot encode this text ({}); check that it is UTF-8",
                        error.what());
    }
}

std::string Tokenizer::piece(Token token) const {
    if (vocabulary_ == nullptr || token >= llama_vocab_n_tokens(vocabulary_)) return "";
    if (token == html_tag_ || (llama_vocab_is_control(vocabulary_, token) && !ends_answer(token) &&
                               is_reasoning_token(spelling(token))))
        return spelling(token);
    std::string text(32, '\0');
    for (;;) {
        const int size = llama_token_to_piece(vocabulary_, token, text.data(), std::ssize(text), 0, false);
        text.resize(std::abs(size));
        if (size >= 0) return text;
    }
}

std::vector<Token> Tokenizer::stop_tokens() const {
    std::vector<Token> tokens;
    for (Token token = 0; vocabulary_ != nullptr && token < llama_vocab_n_tokens(vocabulary_); ++token) {
        if (ends_answer(token)) tokens.push_back(token);
    }
    return tokens;
}

std::string Tokenizer::spelling(Token token) const {
    return vocabulary_ == nullptr || token < 0 || token >= llama_vocab_n_tokens(vocabulary_)
               ? ""
               : llama_vocab_get_text(vocabulary_, token);
}

std::string Tokenizer::start_text() const {
    return names_start_ ? spelling(llama_vocab_bos(vocabulary_)) : "";
}

std::string Tokenizer::end_text() const {
    return vocabulary_ == nullptr ? "" : spelling(llama_vocab_eos(vocabulary_));
}

std::string TextStream::add(std::string_view piece, bool last) {
    text_ += piece;
    size_t end = text_.size();
    for (size_t back = 1; !last && back <= std::min<size_t>(3, text_.size() - released_); ++back) {
        // The leading ones of a character's first byte give its length; later bytes have one.
        const size_t length = std::countl_one(static_cast<unsigned char>(text_[text_.size() - back]));
        if (length > back) end -= back;
        if (length != 1) break;
    }
    const size_t begin = std::exchange(released_, end);
    return text_.substr(begin, end - begin);
}

}  // namespace inspan
