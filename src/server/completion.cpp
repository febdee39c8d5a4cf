#include "server/completion.h"

#include <random>

namespace inspan {
namespace {

constexpr double watch_interval_s = 0.05;
// Proxies close a stream that is silent for long, as one is during a restart or a long prompt.
constexpr double keep_alive_s = 5;

size_t count_characters(std::string_view text) {
    return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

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

Completion::Completion(CompletionRequest order, RequestTable& ledger, const Pieces& pieces,
                       const std::string& model)
    : order_(std::move(order)),
      ledger_(ledger),
      pieces_(pieces),
      wants_logprobs_(order_.requests[0].sampling.logprobs >= 0),
      stop_tokens_(order_.requests[0].stop_tokens),
      unfinished_(std::ssize(order_.requests)) {
    const bool chat = order_.api == Api::chat;
    std::random_device random;
    header_ = {{"id", fmt::format("{}-{:08x}{:08x}{:08x}", chat ? "chatcmpl" : "cmpl", random(), random(),
                                  random())},
               {"object", !chat           ? "text_completion"
                          : order_.stream ? "chat.completion.chunk"
                                          : "chat.completion"},
               {"created", std::time(nullptr)},
               {"model", model}};
    for (int64_t i = 0; i < unfinished_; ++i) {
        if (i % order_.copies == 0) prompt_tokens_ += std::ssize(order_.requests[i].prompt);
        answers_.push_back({{order_.reasoning, order_.stops}, {.content = std::move(order_.echoes[i])}});
    }
    first_id_ = ledger_.submit(std::move(order_.requests), inbox_);
}

Completion::~Completion() {
    for (int64_t i = 0; i < std::ssize(answers_); ++i) ledger_.withdraw(first_id_ + i, &Totals::cancelled);
}

std::optional<size_t> Completion::advance() {
    std::optional<std::variant<Output, ApiError>> news = inbox_->pop(watch_interval_s, Waiting::sleep);
    if (!news) return std::nullopt;
    // NOLINTNEXTLINE(bugprone-exception-copy-constructor-throws): bad_alloc would do as well.
    if (const auto* error = std::get_if<ApiError>(&*news)) throw *error;
    auto& output = std::get<Output>(*news);
    const size_t index = output.request - first_id_;
    // The worker may be a few tokens past a stop string.
    if (answers_[index].finish != Finish::not_yet) return std::nullopt;
    take(index, std::move(output));
    return index;
}

void Completion::take(size_t index, Output output) {
    Answer& answer = answers_[index];
    if (answer.tokens++ == 0 && index % order_.copies == 0) cached_tokens_ += output.cached;
    const bool ends = std::ranges::count(stop_tokens_, output.token) > 0;
    const std::string_view piece = ends ? std::string_view() : pieces_.at(output.token);
    answer.bytes += piece.size();
    if (wants_logprobs_ && !ends)
        answer.scored.push_back({std::move(output.logprobs), answer.bytes, answer.characters});
    answer.characters += count_characters(piece);
    const AnswerText::Part part = answer.text.add(piece, output.finish != Finish::not_yet);
    answer.unsent.reasoning += part.reasoning;
    answer.unsent.content += part.content;
    answer.finish = answer.text.has_stopped() ? Finish::stop : output.finish;
    if (answer.finish == Finish::not_yet) return;
    --unfinished_;
    ledger_.withdraw(output.request, &Totals::completed);
}

Json Completion::chat_logprobs(std::span<const Scored> tokens) const {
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

Json Completion::text_logprobs(std::span<const Scored> tokens) const {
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

// A token is reported only once all of its text is, so that a stop string does not leak this way either.
Json Completion::describe_logprobs(Answer& answer) const {
    if (!wants_logprobs_) return nullptr;
    const auto unreleased = std::ranges::find_if(answer.scored, [&](const Scored& token) {
        return token.end > answer.bytes - answer.text.withheld();
    });
    const std::span<const Scored> released(answer.scored.begin(), unreleased);
    Json json = order_.api == Api::chat ? chat_logprobs(released) : text_logprobs(released);
    answer.scored.erase(answer.scored.begin(), unreleased);
    return json;
}

Json Completion::describe(size_t index) {
    Answer& answer = answers_[index];
    const AnswerText::Part part = std::exchange(answer.unsent, {});
    Json choice = {{"index", index}, {"logprobs", describe_logprobs(answer)}, {"finish_reason", nullptr}};
    if (answer.finish != Finish::not_yet)
        choice["finish_reason"] = answer.finish == Finish::stop ? "stop" : "length";
    if (order_.api == Api::text) {
        choice["text"] = part.content;
        return choice;
    }
    Json& message = choice[order_.stream ? "delta" : "message"] = Json::object();
    if (!order_.stream) message = {{"role", "assistant"}, {"refusal", nullptr}};
    if (!order_.stream || !part.content.empty()) message["content"] = part.content;
    if (!part.reasoning.empty()) message["reasoning_content"] = part.reasoning;
    return choice;
}

Json Completion::usage() const {
    int64_t tokens = 0;
    for (const Answer& answer : answers_) tokens += answer.tokens;
    return {{"prompt_tokens", prompt_tokens_},
            {"completion_tokens", tokens},
            {"total_tokens", prompt_tokens_ + tokens},
            {"prompt_tokens_details", {{"cached_tokens", cached_tokens_}}}};
}

Json Completion::envelope(Json choices) const {
    Json json = header_;
    json["choices"] = std::move(choices);
    if (order_.include_usage) json["usage"] = nullptr;
    return json;
}

Json Completion::collect(const std::function<bool()>& is_gone) {
    for (; unfinished_ > 0; advance()) {
        if (is_gone()) throw ApiError(400, "the client closed its connection");
    }
    Json choices = Json::array();
    for (size_t index = 0; index < answers_.size(); ++index) choices.push_back(describe(index));
    Json json = envelope(std::move(choices));
    json["usage"] = usage();
    return json;
}

void Completion::stream(const std::function<bool()>& is_gone, const HttpResponse::Write& write) {
    for (size_t index = 0; order_.api == Api::chat && index < answers_.size(); ++index) {
        Json opening = describe(index);
        opening.update({{"delta", {{"role", "assistant"}, {"content", ""}}}, {"logprobs", nullptr}});
        if (!write(event(envelope(Json::array({opening}))))) return;
    }
    try {
        for (Stopwatch silence; unfinished_ > 0;) {
            if (is_gone()) return;
            const std::optional<size_t> index = advance();
            const bool has_news = index && (answers_[*index].finish != Finish::not_yet ||
                                            !answers_[*index].unsent.content.empty() ||
                                            !answers_[*index].unsent.reasoning.empty());
            if (!has_news && silence.seconds() < keep_alive_s) continue;
            silence = {};
            if (!write(has_news ? event(envelope(Json::array({describe(*index)}))) : ":\n\n")) return;
        }
    } catch (const ApiError& error) {
        write(event(error.body()));
        return;
    }
    Json last = envelope(Json::array());
    last["usage"] = usage();
    write((order_.include_usage ? event(last) : "") + "data: [DONE]\n\n");
}

}  // namespace inspan
