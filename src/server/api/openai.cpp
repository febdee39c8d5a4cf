#include "server/api/openai.h"

#include "server/api/openai_request.h"
#include "server/api/tokens.h"

namespace inspan {
namespace {

OrderedJson finish_reason(std::optional<Ending> ending) {
    if (!ending) return nullptr;
    return ending == Ending::length ? "length" : ending == Ending::tool_calls ? "tool_calls" : "stop";
}

// What the two kinds of completion have in common: all that lies around a choice.
class ChoicesReply : public Reply {
public:
    OrderedJson whole(const Generation& finished) final {
        OrderedJson choices = OrderedJson::array();
        for (size_t i = 0; i < finished.choices(); ++i) {
            const Answer& answer = finished.answer(i);
            choices.push_back(choice(i, whole_fields(i, answer), answer.ending));
        }
        OrderedJson json = envelope(std::move(choices), false);
        json["usage"] = usage(finished);
        return json;
    }

    std::string closing(const Generation& finished) final {
        OrderedJson last = envelope(OrderedJson::array(), true);
        last["usage"] = usage(finished);
        return (includes_usage_ ? stream_event(last) : "") + "data: [DONE]\n\n";
    }

    std::string failure(const Generation& /*generation*/, const ApiError& error) final {
        return stream_event(error.body());
    }

protected:
    ChoicesReply(const Exchange& exchange, const Decoding& decoding, const Pieces& pieces, bool is_chat)
        : pieces_(pieces),
          wants_logprobs_(decoding.sampling.logprobs >= 0),
          is_chat_(is_chat),
          includes_usage_(exchange.body["stream_options"]["include_usage"].flag()),
          model_(exchange.model),
          id_((is_chat ? "chatcmpl-" : "cmpl-") + random_id(24)) {}

    virtual OrderedJson whole_fields(size_t index, const Answer& answer) = 0;

    std::string chunk(size_t index, OrderedJson fields, std::optional<Ending> ending = {}) const {
        return stream_event(envelope(OrderedJson::array({choice(index, std::move(fields), ending)}), true));
    }

    const Pieces& pieces_;
    const bool wants_logprobs_;

private:
    static OrderedJson choice(size_t index, OrderedJson fields, std::optional<Ending> ending) {
        fields["index"] = index;
        fields["finish_reason"] = finish_reason(ending);
        return fields;
    }

    static OrderedJson usage(const Generation& finished) {
        const auto [prompt, cached, output, reasoning] = finished.counts();
        return {{"prompt_tokens", prompt},
                {"completion_tokens", output},
                {"total_tokens", prompt + output},
                {"prompt_tokens_details", {{"cached_tokens", cached}}},
                {"completion_tokens_details", {{"reasoning_tokens", reasoning}}}};
    }

    OrderedJson envelope(OrderedJson choices, bool is_chunk) const {
        const char* object = !is_chat_  ? "text_completion"
                             : is_chunk ? "chat.completion.chunk"
                                        : "chat.completion";
        OrderedJson json{{"id", id_}, {"object", object}, {"created", created_}, {"model", model_}};
        if (includes_usage_ || !is_chunk) json["usage"] = nullptr;
        json["choices"] = std::move(choices);
        return json;
    }

    const bool is_chat_;
    const bool includes_usage_;
    const std::string model_;
    const std::string id_;
    const int64_t created_ = std::time(nullptr);
};

class ChatReply final : public ChoicesReply {
public:
    ChatReply(const Exchange& exchange, const ChatRequest& chat)
        : ChoicesReply(exchange, chat, exchange.prompter.pieces(), true), calls_(chat.choices) {}

    std::string opening(const Generation& generation) override {
        std::string events;
        for (size_t i = 0; i < generation.choices(); ++i)
            events += chunk(i, {{"delta", {{"role", "assistant"}, {"content", ""}}}, {"logprobs", nullptr}});
        return events;
    }

    // A chunk holds one kind of thing, because some clients look no further than the first that they find.
    std::string update(const Generation& generation, const Delta& delta) override {
        const Answer& answer = generation.answer(delta.choice);
        std::string events;
        std::span<const ScoredToken> scored = delta.scored;
        const auto add = [&](OrderedJson change, bool has_scores, std::optional<Ending> ending) {
            const auto sent = has_scores ? std::exchange(scored, {}) : std::span<const ScoredToken>();
            events +=
                chunk(delta.choice, {{"delta", std::move(change)}, {"logprobs", logprobs(sent)}}, ending);
        };
        for (const PartEvent& event : delta.events) {
            const AnswerPart& part = answer.parts[event.part];
            if (OrderedJson change = change_of(event, part, calls_[delta.choice]); !change.is_null())
                add(std::move(change), part.kind == AnswerPart::Kind::content, {});
        }
        if (answer.ending || !scored.empty()) add(OrderedJson::object(), true, answer.ending);
        return events;
    }

private:
    static OrderedJson call_json(const AnswerPart& call, const std::string& arguments) {
        return {{"id", call.id},
                {"type", "function"},
                {"function", {{"name", call.name}, {"arguments", arguments}}}};
    }

    // Null if the client need not hear of it. `calls` counts those that have begun.
    static OrderedJson change_of(const PartEvent& event, const AnswerPart& part, int& calls) {
        const bool begins = event.kind == PartEvent::Kind::begin;
        if (event.kind == PartEvent::Kind::end || (begins && part.kind != AnswerPart::Kind::call))
            return nullptr;
        if (part.kind == AnswerPart::Kind::reasoning) return {{"reasoning_content", event.text}};
        if (part.kind == AnswerPart::Kind::content) return {{"content", event.text}};
        OrderedJson call =
            begins ? call_json(part, "") : OrderedJson{{"function", {{"arguments", event.text}}}};
        if (begins) ++calls;
        call["index"] = calls - 1;
        return {{"tool_calls", OrderedJson::array({std::move(call)})}};
    }

    // A call that was cut off is left out: agents run whatever is listed, without a look at the
    // finish_reason.
    OrderedJson whole_fields(size_t /*index*/, const Answer& answer) override {
        std::string reasoning;
        std::string content;
        OrderedJson calls;
        for (const AnswerPart& part : answer.parts) {
            if (part.kind == AnswerPart::Kind::reasoning) reasoning += part.text;
            if (part.kind == AnswerPart::Kind::content) content += part.text;
            if (part.kind == AnswerPart::Kind::call && part.is_whole)
                calls.push_back(call_json(part, part.text));
        }
        OrderedJson message{{"role", "assistant"}, {"content", nullptr}, {"refusal", nullptr}};
        if (!content.empty() || calls.empty()) message["content"] = std::move(content);
        if (!reasoning.empty()) message["reasoning_content"] = std::move(reasoning);
        if (!calls.empty()) message["tool_calls"] = std::move(calls);
        return {{"message", std::move(message)}, {"logprobs", logprobs(answer.scored)}};
    }

    OrderedJson logprobs(std::span<const ScoredToken> tokens) const {
        if (!wants_logprobs_) return nullptr;
        const auto entry = [&](const TokenLogit& scored) {
            const std::string& piece = pieces_.at(scored.token);
            return OrderedJson{{"token", token_text(piece)},
                               {"logprob", scored.logit},
                               {"bytes", std::vector<uint8_t>(piece.begin(), piece.end())}};
        };
        OrderedJson content = OrderedJson::array();
        for (const ScoredToken& token : tokens) {
            OrderedJson& top = content.emplace_back(entry(token.logprobs[0]))["top_logprobs"] =
                OrderedJson::array();
            for (const TokenLogit& other : std::span(token.logprobs).subspan(1)) top.push_back(entry(other));
        }
        return {{"content", std::move(content)}, {"refusal", nullptr}};
    }

    std::vector<int> calls_;  // for each choice
};

// The lists of a text completion's `logprobs`, which have one item for each token.
struct TextScores {
    OrderedJson tokens = OrderedJson::array();
    OrderedJson logprobs = OrderedJson::array();
    OrderedJson tops = OrderedJson::array();
    OrderedJson offsets = OrderedJson::array();

    // A prompt's first token has no scores.
    void add(Token token, std::span<const TokenLogit> scores, size_t offset, const Pieces& pieces) {
        tokens.push_back(token_text(pieces.at(token)));
        logprobs.push_back(scores.empty() ? OrderedJson() : OrderedJson(scores[0].logit));
        offsets.push_back(offset);
        OrderedJson& top = tops.emplace_back();
        for (const auto& [id, logprob] : scores) {
            // Two tokens may have one text, and harnesses look for the highest value.
            OrderedJson& value = top[token_text(pieces.at(id))];
            if (value.is_null() || value.get<float>() < logprob) value = logprob;
        }
    }
};

class TextReply final : public ChoicesReply {
public:
    TextReply(const Exchange& exchange, TextRequest text, const Pieces& pieces)
        : ChoicesReply(exchange, text, pieces, false),
          prompter_(exchange.prompter),
          text_(std::move(text)),
          has_begun_(text_.prompts.size() * text_.choices) {}

    std::string opening(const Generation& /*generation*/) override { return ""; }

    std::string update(const Generation& generation, const Delta& delta) override {
        const Answer& answer = generation.answer(delta.choice);
        std::string text;
        for (const PartEvent& event : delta.events) text += event.text;
        return chunk(delta.choice, fields(delta.choice, answer, text, delta.scored), answer.ending);
    }

private:
    OrderedJson whole_fields(size_t index, const Answer& answer) override {
        return fields(index, answer, answer.parts.empty() ? "" : answer.parts[0].text, answer.scored);
    }

    OrderedJson fields(size_t index, const Answer& answer, const std::string& text,
                       std::span<const ScoredToken> scored) {
        const TextPrompt& prompt = text_.prompts[index / text_.choices];
        const bool echoes = text_.echoes && !has_begun_[index];
        has_begun_[index] = true;
        OrderedJson json{{"text", echoes ? prompt.text + text : text}, {"logprobs", nullptr}};
        if (!wants_logprobs_) return json;
        TextScores scores;
        if (echoes) score_prompt(prompt, answer, scores);
        const size_t start = text_.echoes ? count_characters(prompt.text) : 0;
        for (const auto& [logprobs, offset] : scored)
            scores.add(logprobs[0].token, logprobs, start + offset, pieces_);
        json["logprobs"] = {{"tokens", std::move(scores.tokens)},
                            {"token_logprobs", std::move(scores.logprobs)},
                            {"top_logprobs", std::move(scores.tops)},
                            {"text_offset", std::move(scores.offsets)}};
        return json;
    }

    void score_prompt(const TextPrompt& prompt, const Answer& answer, TextScores& scores) const {
        std::string_view rest = prompt.text;
        size_t offset = 0;
        for (size_t i = 0; i < prompt.tokens.size(); ++i) {
            const Token token = prompt.tokens[i];
            scores.add(token, i == 0 ? std::span<const TokenLogit>() : answer.prompt_logprobs.at(i - 1),
                       offset, pieces_);
            // The text lacks a start token or a space that the tokenizer has added.
            const std::string spelt = spelt_token(token, prompter_);
            std::string_view piece = spelt;
            if (!rest.starts_with(piece) && piece.starts_with(' ')) piece.remove_prefix(1);
            if (!rest.starts_with(piece)) continue;
            rest.remove_prefix(piece.size());
            offset += count_characters(piece);
        }
    }

    const Prompter& prompter_;
    const TextRequest text_;
    std::vector<bool> has_begun_;  // for each choice
};

}  // namespace

HttpResponse post_chat_completions(const Exchange& exchange) {
    const ChatRequest chat = read_chat_request(exchange.body, exchange.prompter);
    return respond(exchange, prepare_chat(chat, exchange.prompter),
                   std::make_shared<ChatReply>(exchange, chat));
}

HttpResponse post_completions(const Exchange& exchange) {
    TextRequest text = read_text_request(exchange.body, exchange.prompter);
    CompletionRequest completion = prepare_text(text, exchange.prompter);
    auto reply = std::make_shared<TextReply>(exchange, std::move(text), *completion.pieces);
    return respond(exchange, std::move(completion), std::move(reply));
}

}  // namespace inspan
