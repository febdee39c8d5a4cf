#include "engine/requests.h"

#include <cstring>

namespace inspan {

// In binary, since a long prompt has millions of entries. All its tokens have equally many.
void to_json(Json& json, const PromptLogprobs& logprobs) {
    json = nullptr;
    if (logprobs.tokens.empty()) return;
    std::vector<uint8_t> bytes;
    for (const std::vector<TokenLogit>& entries : logprobs.tokens) {
        const auto* first = reinterpret_cast<const uint8_t*>(entries.data());
        bytes.insert(bytes.end(), first, first + std::span(entries).size_bytes());
    }
    json = {{"tokens", logprobs.tokens.size()}, {"entries", Json::binary(std::move(bytes))}};
}

void from_json(const Json& json, PromptLogprobs& logprobs) {
    logprobs = {};
    if (json.is_null()) return;
    const std::vector<uint8_t>& bytes = json.at("entries").get_binary();
    const size_t tokens = json.at("tokens");
    const size_t width = bytes.size() / sizeof(TokenLogit) / tokens;
    logprobs.tokens.assign(tokens, std::vector<TokenLogit>(width));
    for (size_t i = 0; i < tokens; ++i)
        std::memcpy(logprobs.tokens[i].data(), &bytes[i * width * sizeof(TokenLogit)],
                    width * sizeof(TokenLogit));
}

}  // namespace inspan
