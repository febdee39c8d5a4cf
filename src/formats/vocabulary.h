// A tokenizer in the form that GGUF stores, and its import from a Hugging Face checkpoint.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"

namespace inspan {

// The values of tokenizer.ggml.token_type.
enum class TokenKind : int32_t {
    normal = 1,
    unknown = 2,
    control = 3,
    user_defined = 4,
    unused = 5,
    byte = 6
};

struct Vocabulary {
    // "gpt2" for byte-level BPE, "llama" for SentencePiece, "gemma4" for BPE on SentencePiece's characters
    std::string model = "no_vocab";
    std::string splitter = "default";  // libllama's name for the rule that cuts text into words
    std::vector<std::string> tokens;
    std::vector<TokenKind> kinds;
    std::vector<float> scores;
    std::vector<std::string> merges;
    std::map<std::string, int64_t> special_ids;  // by "bos", "eos", "eot" and "eom"
    bool add_bos = false;
    bool add_space_prefix = false;
    std::string chat_template;
    std::string tool_template;  // for chats with tools, if the checkpoint has one named tool_use
};

constexpr Bytes most_tokenizer_bytes = 128 * mebibyte;

// Throws for a token that is absurdly long, or spelt like another, on which libllama would abort.
void check_tokens(std::span<const std::string> tokens, std::string_view origin);

constexpr const char* tool_template_file = "additional_chat_templates/tool_use.jinja";

// The files of a checkpoint that import_vocabulary reads, beside config.json.
constexpr std::array vocabulary_file_names{"tokenizer.json",         "tokenizer_config.json",
                                           "generation_config.json", "chat_template.jinja",
                                           "chat_template.json",     tool_template_file};

// Reads tokenizer.json and the files beside it. `size` is the height of the embedding table.
// A folder with no tokenizer gives a model that takes only token ids.
Vocabulary import_vocabulary(const Path& folder, int64_t size);

// One token for each byte, then filler: enough for a random model to take text.
Vocabulary byte_vocabulary(int64_t size);

}  // namespace inspan
