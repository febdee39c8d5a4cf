#include "server/api/responses_reply.h"

#include "server/api/responses_request.h"

namespace inspan {
namespace {

// The fields of a response that are known before it begins. Most repeat the request's.
OrderedJson response_settings(const Field& body, const std::string& model) {
    OrderedJson settings = {{"id", "resp_" + random_id(24)},
                            {"object", "response"},
                            {"created_at", std::time(nullptr)},
                            {"model", model},
                            {"store", false},
                            {"background", false},
                            {"previous_response_id", nullptr},
                            {"truncation", "disabled"},
                            {"tools", OrderedJson::array()}};
    for (const Field& tool : body["tools"].items()) {
        if (!ResponsesTools::is_left_out(tool)) settings["tools"].push_back(tool.json());
    }
    static const OrderedJson defaults = OrderedJson::parse(R"({
        "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
        "reasoning": null, "temperature": 1, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "top_p": 1
    })");
    for (const auto& [key, value] : defaults.items()) settings[key] = body[key] ? body[key].json() : value;
    return settings;
}

OrderedJson responses_usage(const Generation::Counts& counts) {
    return {{"input_tokens", counts.prompt},
            {"input_tokens_details", {{"cached_tokens", counts.cached}, {"cache_write_tokens", 0}}},
            {"output_tokens", counts.output},
            {"output_tokens_details", {{"reasoning_tokens", counts.reasoning}}},
            {"total_tokens", counts.prompt + counts.output}};
}

OrderedJson text_part(AnswerPart::Kind kind, const std::string& text) {
    if (kind == AnswerPart::Kind::reasoning) return {{"type", "reasoning_text"}, {"text", text}};
    return {{"type", "output_text"},
            {"text", text},
            {"annotations", OrderedJson::array()},
            {"logprobs", OrderedJson::array()}};
}

class ResponsesReply : public Reply {
public:
    ResponsesReply(OrderedJson settings, ResponsesTools tools)
        : settings_(std::move(settings)), tools_(std::move(tools)) {}

    OrderedJson whole(const Generation& generation) override {
        const Answer& answer = generation.answer();
        const bool is_cut = answer.ending == Ending::length;
        OrderedJson output = OrderedJson::array();
        for (size_t index = 0; index < answer.parts.size(); ++index) {
            // Clients run each call that they find in a finished response, whatever its status.
            if (answer.parts[index].is_whole || !answer.ending) output.push_back(item(answer, index));
        }
        OrderedJson response = settings_;
        response.update(
            {{"status", !answer.ending ? "in_progress"
                        : is_cut       ? "incomplete"
                                       : "completed"},
             {"error", nullptr},
             {"incomplete_details", is_cut ? OrderedJson{{"reason", "max_output_tokens"}} : OrderedJson()},
             {"output", std::move(output)},
             {"usage", answer.ending ? responses_usage(generation.counts()) : OrderedJson()}});
        return response;
    }

    std::string opening(const Generation& generation) override {
        const std::string created = event("created", {{"response", whole(generation)}});
        return created + keep_alive(generation);
    }

    std::string update(const Generation& generation, const Delta& delta) override {
        const Answer& answer = generation.answer();
        std::string events;
        for (const PartEvent& step : delta.events) {
            if (step.kind == PartEvent::Kind::begin) events += begin_item(answer.parts[step.part], step.part);
            if (step.kind == PartEvent::Kind::text) events += grow_item(answer.parts[step.part], step);
            // Codex runs a call as soon as its item is done.
            if (step.kind == PartEvent::Kind::end && answer.parts[step.part].is_whole)
                events += end_item(answer, step.part);
        }
        return events;
    }

    std::string closing(const Generation& finished) override {
        const OrderedJson response = whole(finished);
        return event(response["status"].get<std::string>(), {{"response", response}});
    }

    std::string failure(const Generation&, const ApiError& error) override {
        // Clients try again after the first, but not after the second.
        const char* code = error.status() >= 500 ? "server_error" : "invalid_prompt";
        OrderedJson response = settings_;
        response.update({{"status", "failed"},
                         {"error", {{"code", code}, {"message", error.what()}}},
                         {"output", OrderedJson::array()}});
        return event("failed", {{"response", std::move(response)}});
    }

    // A comment does not restart Codex's timer for silence.
    std::string keep_alive(const Generation& generation) override {
        return event("in_progress", {{"response", whole(generation)}});
    }

private:
    using ToolKind = ResponsesTools::Kind;

    std::string event(const std::string& name, const OrderedJson& fields) {
        const std::string type = "response." + name;
        OrderedJson data = {{"type", type}, {"sequence_number", sequence_++}};
        data.update(fields);
        return stream_event(data, type);
    }

    // About what is inside an item.
    std::string inner_event(const std::string& name, const AnswerPart& part, size_t index,
                            OrderedJson fields) {
        fields.update({{"item_id", item_id(part, index)}, {"output_index", index}});
        if (part.kind != AnswerPart::Kind::call) fields["content_index"] = 0;
        if (name.starts_with("output_text")) fields["logprobs"] = OrderedJson::array();
        return event(name, fields);
    }

    std::string item_id(const AnswerPart& part, size_t index) const {
        const char* prefix = part.kind == AnswerPart::Kind::reasoning ? "rs"
                             : part.kind == AnswerPart::Kind::content ? "msg"
                                                                      : "fc";
        return fmt::format("{}_{}{}", prefix, item_stem_, index);
    }

    bool is_call(const AnswerPart& part, ToolKind kind) const {
        return part.kind == AnswerPart::Kind::call && tools_.origin(part.name).kind == kind;
    }

    OrderedJson item(const Answer& answer, size_t index) const {
        const AnswerPart& part = answer.parts[index];
        const bool is_latest = index + 1 == answer.parts.size();
        if (part.kind == AnswerPart::Kind::call)
            return item(part, index, part.is_whole ? "completed" : "in_progress");
        if (is_latest && !answer.ending) return item(part, index, "in_progress");
        return item(part, index, is_latest && answer.ending == Ending::length ? "incomplete" : "completed");
    }

    OrderedJson item(const AnswerPart& part, size_t index, const char* status) const {
        OrderedJson json = {{"id", item_id(part, index)}, {"status", status}};
        if (part.kind == AnswerPart::Kind::call) {
            json.update(call_fields(part));
            return json;
        }
        if (part.kind == AnswerPart::Kind::reasoning)
            json.update({{"type", "reasoning"}, {"summary", OrderedJson::array()}});
        else
            json.update({{"type", "message"}, {"role", "assistant"}});
        json["content"] = OrderedJson::array();
        if (!part.text.empty()) json["content"].push_back(text_part(part.kind, part.text));
        return json;
    }

    OrderedJson call_fields(const AnswerPart& call) const {
        const ResponsesTools::Origin tool = tools_.origin(call.name);
        const auto arguments = [&] {
            return call.is_whole ? parse_ordered_json(call.text, "the model's call") : OrderedJson::object();
        };
        if (tool.kind == ToolKind::search) {
            return {{"type", "tool_search_call"},
                    {"call_id", call.id},
                    {"execution", "client"},
                    {"arguments", arguments()}};
        }
        OrderedJson fields = {{"call_id", call.id}, {"name", tool.name}};
        if (!tool.space.empty()) fields["namespace"] = tool.space;
        if (tool.kind == ToolKind::custom)
            fields.update({{"type", "custom_tool_call"},
                           {"input", arguments().value(ResponsesTools::custom_argument, "")}});
        else
            fields.update({{"type", "function_call"}, {"arguments", call.text}});
        return fields;
    }

    std::string begin_item(const AnswerPart& part, size_t index) {
        const AnswerPart blank{.kind = part.kind, .name = part.name, .id = part.id, .is_whole = false};
        std::string events = event("output_item.added",
                                   {{"output_index", index}, {"item", item(blank, index, "in_progress")}});
        if (part.kind != AnswerPart::Kind::call)
            events += inner_event("content_part.added", part, index, {{"part", text_part(part.kind, "")}});
        return events;
    }

    std::string grow_item(const AnswerPart& part, const PartEvent& step) {
        if (part.kind != AnswerPart::Kind::call)
            return inner_event(text_event(part) + ".delta", part, step.part, {{"delta", step.text}});
        // Other calls can be translated only once they are whole.
        if (!is_call(part, ToolKind::function)) return "";
        return inner_event("function_call_arguments.delta", part, step.part, {{"delta", step.text}});
    }

    std::string end_item(const Answer& answer, size_t index) {
        const AnswerPart& part = answer.parts[index];
        const OrderedJson done = item(answer, index);
        std::string events;
        const auto add = [&](const std::string& name, const OrderedJson& fields) {
            events += inner_event(name, part, index, fields);
        };
        if (part.kind != AnswerPart::Kind::call) {
            add(text_event(part) + ".done", {{"text", part.text}});
            add("content_part.done", {{"part", text_part(part.kind, part.text)}});
        } else if (is_call(part, ToolKind::function)) {
            add("function_call_arguments.done", {{"name", done["name"]}, {"arguments", part.text}});
        } else if (is_call(part, ToolKind::custom)) {
            add("custom_tool_call_input.delta", {{"delta", done["input"]}});
            add("custom_tool_call_input.done", {{"input", done["input"]}});
        }
        return events + event("output_item.done", {{"output_index", index}, {"item", done}});
    }

    static std::string text_event(const AnswerPart& part) {
        return part.kind == AnswerPart::Kind::reasoning ? "reasoning_text" : "output_text";
    }

    const OrderedJson settings_;
    const ResponsesTools tools_;
    const std::string item_stem_ = random_id(24);
    int64_t sequence_ = 0;
};

}  // namespace

HttpResponse post_responses(const Exchange& exchange) {
    ResponsesRequest request = read_responses_request(exchange.body, exchange.prompter);
    return respond(exchange, prepare_chat(request.chat, exchange.prompter, "input"),
                   std::make_shared<ResponsesReply>(response_settings(exchange.body, exchange.model),
                                                    std::move(request.tools)));
}

}  // namespace inspan
