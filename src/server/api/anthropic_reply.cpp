#include "server/api/anthropic_reply.h"

#include "server/api/anthropic_request.h"

namespace inspan {
namespace {

// Clients may drop a thinking block that has none from the history. Nothing checks it.
constexpr const char* thinking_signature = "inspan";

std::string anthropic_event(const char* type, const OrderedJson& fields = OrderedJson::object()) {
    OrderedJson data = {{"type", type}};
    data.update(fields);
    return stream_event(data, type);
}

// As it begins in a stream, or with all that it holds.
OrderedJson content_block(const AnswerPart& part, bool is_filled) {
    const std::string text = is_filled ? part.text : "";
    if (part.kind == AnswerPart::Kind::content) return {{"type", "text"}, {"text", text}};
    if (part.kind == AnswerPart::Kind::reasoning)
        return {{"type", "thinking"}, {"thinking", text}, {"signature", is_filled ? thinking_signature : ""}};
    return {{"type", "tool_use"},
            {"id", part.id},
            {"name", part.name},
            {"input", is_filled ? parse_ordered_json(text, "the model's call") : OrderedJson::object()}};
}

std::string block_delta(size_t index, const char* type, const char* key, const std::string& text) {
    return anthropic_event("content_block_delta",
                           {{"index", index}, {"delta", {{"type", type}, {key, text}}}});
}

std::string block_events(const PartEvent& event, const AnswerPart& part) {
    using enum AnswerPart::Kind;
    if (event.kind == PartEvent::Kind::begin) {
        return anthropic_event("content_block_start",
                               {{"index", event.part}, {"content_block", content_block(part, false)}});
    }
    if (event.kind == PartEvent::Kind::text) {
        if (part.kind == content) return block_delta(event.part, "text_delta", "text", event.text);
        if (part.kind == reasoning) return block_delta(event.part, "thinking_delta", "thinking", event.text);
        return block_delta(event.part, "input_json_delta", "partial_json", event.text);
    }
    // Agents run a call as soon as its block stops.
    if (!part.is_whole) return "";
    return (part.kind == reasoning
                ? block_delta(event.part, "signature_delta", "signature", thinking_signature)
                : "") +
           anthropic_event("content_block_stop", {{"index", event.part}});
}

OrderedJson stop_fields(const Answer& answer) {
    const auto fields = [](const OrderedJson& reason, const OrderedJson& sequence = {}) {
        return OrderedJson{{"stop_reason", reason}, {"stop_sequence", sequence}};
    };
    if (answer.ending == Ending::end_of_turn) return fields("end_turn");
    if (answer.ending == Ending::stop_string) return fields("stop_sequence", answer.stop_string);
    if (answer.ending == Ending::tool_calls) return fields("tool_use");
    // Also where the context is full: it is the one reason that every client takes for a cut.
    if (answer.ending == Ending::length) return fields("max_tokens");
    return fields(nullptr);
}

// Unlike OpenAI's, the counts of input add up to the prompt.
OrderedJson anthropic_usage(const Generation::Counts& counts) {
    return {{"input_tokens", counts.prompt - counts.cached},
            {"cache_creation_input_tokens", 0},
            {"cache_read_input_tokens", counts.cached},
            {"output_tokens", counts.output},
            {"output_tokens_details", {{"thinking_tokens", counts.reasoning}}}};
}

class AnthropicReply : public Reply {
public:
    explicit AnthropicReply(std::string model) : model_(std::move(model)) {}

    OrderedJson whole(const Generation& generation) override {
        OrderedJson content = OrderedJson::array();
        for (const AnswerPart& part : generation.answer().parts) {
            if (part.is_whole) content.push_back(content_block(part, true));
        }
        OrderedJson message = {
            {"id", "msg_" + random_id(24)},  {"type", "message"},
            {"role", "assistant"},           {"model", model_},
            {"content", std::move(content)}, {"usage", anthropic_usage(generation.counts())}};
        message.update(stop_fields(generation.answer()));
        return message;
    }

    std::string opening(const Generation& generation) override {
        return anthropic_event("message_start", {{"message", whole(generation)}});
    }

    std::string update(const Generation& generation, const Delta& delta) override {
        std::string events;
        for (const PartEvent& event : delta.events)
            events += block_events(event, generation.answer().parts[event.part]);
        return events;
    }

    std::string closing(const Generation& finished) override {
        return anthropic_event("message_delta", {{"delta", stop_fields(finished.answer())},
                                                 {"usage", anthropic_usage(finished.counts())}}) +
               anthropic_event("message_stop");
    }

    std::string failure(const Generation&, const ApiError& error) override {
        return stream_event(anthropic_error(error), "error");
    }

    std::string keep_alive(const Generation&) override { return anthropic_event("ping"); }

private:
    std::string model_;
};

const char* anthropic_error_type(int status) {
    switch (status) {
        case 401: return "authentication_error";
        case 403: return "permission_error";
        case 404: return "not_found_error";
        case 413: return "request_too_large";
        case 429: return "rate_limit_error";
        case 503: return "overloaded_error";
        default: return status >= 500 ? "api_error" : "invalid_request_error";
    }
}

}  // namespace

HttpResponse post_messages(const Exchange& exchange) {
    const ChatRequest chat = read_anthropic_request(exchange.body, exchange.prompter);
    return respond(exchange, prepare_chat(chat, exchange.prompter),
                   std::make_shared<AnthropicReply>(exchange.model));
}

HttpResponse post_count_tokens(const Exchange& exchange) {
    const ChatRequest chat = read_anthropic_request(exchange.body, exchange.prompter);
    return json_response(
        {{"input_tokens", exchange.prompter.tokenize(chat.conversation, chat.rules).size()}});
}

OrderedJson anthropic_error(const ApiError& error) {
    return {{"type", "error"},
            {"error", {{"type", anthropic_error_type(error.status())}, {"message", error.what()}}}};
}

}  // namespace inspan
