#include "server/api/responses_request.h"

#include <fmt/ranges.h>

#include "server/api/history.h"

namespace inspan {
namespace {

ApiError needs_storage(const Field& field, std::string_view what) {
    return field.unsupported(fmt::format(
        "{}, as it stores nothing; send the whole conversation in 'input' and wait for the answer", what));
}

void refuse_responses_fields(const Field& body) {
    for (const char* key : {"previous_response_id", "conversation", "prompt"}) {
        if (body[key]) throw needs_storage(body[key], fmt::format("'{}'", key));
    }
    if (body["background"].flag()) throw needs_storage(body["background"], "'background'");
    constexpr const char* logprobs = "logprobs here; /v1/chat/completions has them";
    if (body["top_logprobs"].whole(0, max_logprobs, 0) > 0) throw body["top_logprobs"].unsupported(logprobs);
    for (const Field& extra : body["include"].items()) {
        if (extra.text() == "message.output_text.logprobs") throw extra.unsupported(logprobs);
    }
}

std::string read_call_output(const Field& output) {
    if (!output.json().is_array()) return output.text();
    std::string text;
    for (const Field& part : output.items()) {
        const std::string type = part["type"].text();
        append_line(text,
                    type == "input_image" || type == "input_file" ? unreadable_note : part["text"].text());
    }
    return text;
}

// Encrypted content is another server's, and is left out.
std::string read_reasoning_item(const Field& item) {
    std::string text;
    for (const Field& part : item[item["content"].json().empty() ? "summary" : "content"].items())
        append_line(text, part["text"].text());
    return text;
}

void read_message_item(const Field& item, std::vector<ChatMessage>& messages) {
    const std::string role = item["role"].one_of({"system", "developer", "user", "assistant"});
    std::string content = read_content(item["content"]);
    if (role == "assistant")
        append_line(turn_of(role, messages).content, content);
    else
        messages.push_back({role == "developer" ? "system" : role, std::move(content)});
}

// The reasoning, text and calls of one answer come as separate items.
void read_input_item(const Field& item, ResponsesRequest& request) {
    std::vector<ChatMessage>& messages = request.chat.conversation.messages;
    const auto add_call = [&](std::string arguments) {
        turn_of("assistant", messages)
            .calls.push_back({item["call_id"].text(), ResponsesTools::flat_name(item), std::move(arguments)});
    };
    const auto add_result = [&](std::string text) {
        messages.push_back({.role = "tool", .content = std::move(text), .call_id = item["call_id"].text()});
    };
    const std::string type = item["type"].text(item["id"] && !item["role"] ? "item_reference" : "message");
    if (type == "message") {
        read_message_item(item, messages);
    } else if (type == "reasoning") {
        if (const std::string text = read_reasoning_item(item); !text.empty())
            append_line(turn_of("assistant", messages).reasoning, text);
    } else if (type == "function_call") {
        add_call(item["arguments"].text());
    } else if (type == "custom_tool_call") {
        add_call(dump_ordered_json({{ResponsesTools::custom_argument, item["input"].text()}}));
    } else if (type == "tool_search_call") {
        add_call(dump_ordered_json(item["arguments"].json()));
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
        add_result(read_call_output(item["output"]));
    } else if (type == "tool_search_output") {
        add_result(fmt::format("Tools found: [{}]", fmt::join(request.tools.add(item["tools"], true), ", ")));
    } else if (type == "additional_tools") {
        request.tools.add(item["tools"], true);
    } else if (type == "item_reference") {
        throw needs_storage(item, "references to items");
    } else {
        throw item.unsupported(fmt::format("items of the type '{:.40}'", type));
    }
}

void read_responses_input(const Field& body, ResponsesRequest& request) {
    std::vector<ChatMessage>& messages = request.chat.conversation.messages;
    if (std::string instructions = body["instructions"].text(""); !instructions.empty())
        messages.push_back({"system", std::move(instructions)});
    const Field input = body["input"];
    if (input.json().is_array()) {
        for (const Field& item : input.items()) read_input_item(item, request);
    } else if (input) {
        messages.push_back({"user", input.text()});
    }
    if (messages.empty()) throw input.invalid("text, or a list with at least one message");
}

void read_responses_choice(const Field& choice, ChatRequest& chat) {
    if (!choice.json().is_object()) return choose_tools(choice, read_tool_mode(choice), {}, chat);
    std::vector<std::string> names;
    const bool is_named = choice["type"].one_of({"function", "custom", "allowed_tools"}) != "allowed_tools";
    if (is_named) {
        names.push_back(ResponsesTools::flat_name(choice));
        chat.rules.parallel_calls = false;
    }
    for (const Field& tool : choice["tools"].items()) names.push_back(ResponsesTools::flat_name(tool));
    if (names.empty()) throw choice["tools"].invalid("a list of at least one tool");
    choose_tools(choice, is_named ? ToolChoice::required : read_tool_mode(choice["mode"]), names, chat);
}

}  // namespace

ResponsesRequest read_responses_request(const Field& body, const Prompter& prompter) {
    refuse_responses_fields(body);
    ResponsesRequest request;
    ChatRequest& chat = request.chat;
    read_sampling(body, prompter, chat);
    chat.max_tokens = read_max_tokens(body["max_output_tokens"]);
    request.tools.add(body["tools"], false);
    read_responses_input(body, request);
    offer_tools(request.tools.take_functions(), chat);
    chat.rules.parallel_calls = body["parallel_tool_calls"].flag(true);
    read_responses_choice(body["tool_choice"], chat);
    if (const Field format = body["text"]["format"]) read_format(format["type"], format, chat.rules);
    set_variables(body, {.effort = body["reasoning"]["effort"].text("")}, chat.conversation);
    return request;
}

}  // namespace inspan
