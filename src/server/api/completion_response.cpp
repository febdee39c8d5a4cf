#include "server/api/completion_response.h"

#include <random>

namespace inspan {
namespace {

// Proxies close a stream that is silent for long, as one is during a restart or a long prompt.
constexpr double keep_alive_s = 5;

// OpenAI's spelling, in which parts of different characters stay apart.
std::string token_text(const std::string& piece) {
    if (Json::parse(dump_json(piece)) == piece) return piece;
    std::string text = "bytes:";
    for (const unsigned char byte : piece) text += fmt::format("\\x{:02x}", byte);
    return text;
}

std::string event(const Json& json) {
    return "data: " + dump_json(json) + "\n\n";
}

}  // namespace

CompletionResponse::CompletionResponse(CompletionRequest request, RequestTable& table, const Pieces& pieces,
                                       const std::string& model)
    : pieces_(pieces),
      is_chat_(request.api == Api::chat),
      streams_(request.stream),
      includes_usage_(request.include_usage),
      wants_logprobs_(request.wants_logprobs()),
      generation_(std::move(request), table, pieces) {
    std::random_device random;
    header_ = {{"id", fmt::format("{}-{:08x}{:08x}{:08x}", is_chat_ ? "chatcmpl" : "cmpl", random(), random(),
                                  random())},
               {"object", !is_chat_  ? "text_completion"
                          : streams_ ? "chat.completion.chunk"
                                     : "chat.completion"},
               {"created", std::time(nullptr)},
               {"model", model}};
}

Json CompletionResponse::chat_logprobs(std::span<const Scored> tokens) const {
    const auto entry = [&](const TokenLogit& scored) {
        const std::string& piece = pieces_.at(scored.token);
        return Json{{"token", token_text(piece)},
                    {"logprob", scored.logit},
                    {"bytes", std::vector<uint8_t>(piece.begin(), piece.end())}};
    };
    Json content = Json::array();
    for (const Scored& token : tokens) {
        Json& top = content.emplace_back(entry(token.logprobs[0]))["top_logprobs"] = Json::array();
        for (const TokenLogit& other : std::span(token.logprobs).subspan(1)) top.push_back(entry(other));
    }
    return {{"content", std::move(content)}, {"refusal", nullptr}};
}

Json CompletionResponse::text_logprobs(std::span<const Scored> tokens) const {
    Json result;
    for (const char* key : {"tokens", "token_logprobs", "top_logprobs", "text_offset"})
        result[key] = Json::array();
    for (const Scored& token : tokens) {
        result["tokens"].push_back(token_text(pieces_.at(token.logprobs[0].token)));
        result["token_logprobs"].push_back(token.logprobs[0].logit);
        result["text_offset"].push_back(token.offset);
        Json& top = result["top_logprobs"].emplace_back(Json::object());
        for (const auto& [id, logprob] : token.logprobs) top.emplace(token_text(pieces_.at(id)), logprob);
    }
    return result;
}

Json CompletionResponse::describe(size_t index) {
    const auto [part, scored, finish] = generation_.take_delta(index);
    Json choice = {{"index", index}, {"logprobs", nullptr}, {"finish_reason", nullptr}};
    if (wants_logprobs_) choice["logprobs"] = is_chat_ ? chat_logprobs(scored) : text_logprobs(scored);
    if (finish != Finish::not_yet) choice["finish_reason"] = finish == Finish::stop ? "stop" : "length";
    if (!is_chat_) {
        choice["text"] = part.content;
        return choice;
    }
    Json& message = choice[streams_ ? "delta" : "message"] = Json::object();
    if (!streams_) message = {{"role", "assistant"}, {"refusal", nullptr}};
    if (!streams_ || !part.content.empty()) message["content"] = part.content;
    if (!part.reasoning.empty()) message["reasoning_content"] = part.reasoning;
    return choice;
}

Json CompletionResponse::usage() const {
    const auto [prompt, cached, output] = generation_.counts();
    return {{"prompt_tokens", prompt},
            {"completion_tokens", output},
            {"total_tokens", prompt + output},
            {"prompt_tokens_details", {{"cached_tokens", cached}}}};
}

Json CompletionResponse::envelope(Json choices) const {
    Json json = header_;
    json["choices"] = std::move(choices);
    if (includes_usage_) json["usage"] = nullptr;
    return json;
}

Json CompletionResponse::collect(const std::function<bool()>& is_gone) {
    for (; !generation_.is_finished(); generation_.advance()) {
        if (is_gone()) throw ApiError(400, "the client closed its connection");
    }
    Json choices = Json::array();
    for (size_t index = 0; index < generation_.choices(); ++index) choices.push_back(describe(index));
    Json json = envelope(std::move(choices));
    json["usage"] = usage();
    return json;
}

void CompletionResponse::stream(const std::function<bool()>& is_gone, const HttpResponse::Write& write) {
    for (size_t index = 0; is_chat_ && index < generation_.choices(); ++index) {
        Json opening = describe(index);
        opening.update({{"delta", {{"role", "assistant"}, {"content", ""}}}, {"logprobs", nullptr}});
        if (!write(event(envelope(Json::array({opening}))))) return;
    }
    try {
        for (Stopwatch silence; !generation_.is_finished();) {
            if (is_gone()) return;
            const std::optional<size_t> index = generation_.advance();
            if (!index && silence.seconds() < keep_alive_s) continue;
            silence = {};
            if (!write(index ? event(envelope(Json::array({describe(*index)}))) : ":\n\n")) return;
        }
    } catch (const ApiError& error) {
        write(event(error.body()));
        return;
    }
    Json last = envelope(Json::array());
    last["usage"] = usage();
    write((includes_usage_ ? event(last) : "") + "data: [DONE]\n\n");
}

}  // namespace inspan
