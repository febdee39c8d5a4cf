#include "server/api/tokens.h"

#include "server/api/common_fields.h"
#include "server/api/openai_request.h"

namespace inspan {
namespace {

// Each token's text takes some hundred bytes while the answer is built.
constexpr size_t max_spelt_tokens = 1 << 18;

// vLLM calls the text `prompt` and adds the start token. llama.cpp calls it `content` and does not.
std::vector<Token> tokens_asked_for(const Field& body, const Prompter& prompter) {
    if (body["messages"]) {
        const ChatRequest chat = read_chat_request(body, prompter);
        return prompter.tokenize(chat.conversation, chat.rules);
    }
    if (const Field parses = body["parse_special"]; !parses.flag(true))
        throw parses.unsupported("'parse_special' set to false");
    if (const Field content = body["content"])
        return prompter.tokenize(content.text(), body["add_special"].flag(), content.name());
    return prompter.tokenize(body["prompt"].text(), body["add_special_tokens"].flag(true), "prompt");
}

}  // namespace

std::string spelt_token(Token token, const Prompter& prompter) {
    const std::string& piece = prompter.pieces()[token];
    return piece.empty() ? prompter.detokenize({&token, 1}) : piece;
}

std::string token_text(const std::string& piece) {
    if (Json::parse(dump_json(piece)) == piece) return piece;
    std::string text = "bytes:";
    for (const unsigned char byte : piece) text += fmt::format("\\x{:02x}", byte);
    return text;
}

HttpResponse post_tokenize(const Exchange& exchange) {
    const auto& [body, http, model, prompter, table] = exchange;
    const bool with_pieces = body["with_pieces"].flag();
    const bool with_texts = body["return_token_strs"].flag();
    OrderedJson tokens = OrderedJson::array();
    OrderedJson texts = with_texts ? OrderedJson::array() : OrderedJson();
    const std::vector<Token> ids = tokens_asked_for(body, prompter);
    if ((with_pieces || with_texts) && ids.size() > max_spelt_tokens) {
        throw body[with_pieces ? "with_pieces" : "return_token_strs"].invalid(
            fmt::format("false for a text of more than {} tokens", max_spelt_tokens));
    }
    for (const Token token : ids) {
        if (with_texts) texts.push_back(token_text(spelt_token(token, prompter)));
        if (!with_pieces) {
            tokens.push_back(token);
            continue;
        }
        const std::string piece = spelt_token(token, prompter);
        tokens.push_back({{"id", token},
                          {"piece", token_text(piece) == piece
                                        ? OrderedJson(piece)
                                        : OrderedJson(std::vector<uint8_t>(piece.begin(), piece.end()))}});
    }
    return json_response({{"count", tokens.size()},
                          {"max_model_len", prompter.context()},
                          {"tokens", std::move(tokens)},
                          {"token_strs", std::move(texts)}});
}

HttpResponse post_detokenize(const Exchange& exchange) {
    const Field ids = exchange.body["tokens"];
    if (!ids) throw ids.invalid("a list of token ids");
    std::vector<Token> tokens;
    for (const Field& id : ids.items()) tokens.push_back(read_token(id, exchange.prompter));
    const std::string text = exchange.prompter.detokenize(tokens);
    return json_response({{"prompt", text}, {"content", text}});
}

}  // namespace inspan
