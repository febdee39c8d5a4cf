#include "server/api/openai_request.h"

#include "server/api/common_fields.h"

namespace inspan {
namespace {

constexpr int64_t max_choices = 128;

// Fields of OpenAI, vLLM and llama.cpp that would change the answer, each with the value that does not.
constexpr const char* unsupported_fields = R"({
    "functions": [], "audio": null, "modalities": ["text"], "web_search_options": null,
    "verbosity": "medium", "suffix": "", "documents": [], "chat_template": null,
    "skip_special_tokens": true, "include_stop_str_in_output": false,
    "truncate_prompt_tokens": null, "prompt_logprobs": null, "prompt_embeds": null, "min_tokens": 0,
    "use_beam_search": false, "length_penalty": 1, "bad_words": [], "allowed_token_ids": null,
    "guided_json": null, "guided_regex": null, "guided_choice": null, "guided_grammar": null,
    "structured_outputs": null, "grammar_lazy": false, "images": [], "image_data": [], "lora": [],
    "mirostat": 0, "typical_p": 1, "tfs_z": 1, "top_a": 0, "dry_multiplier": 0, "xtc_probability": 0,
    "dynatemp_range": 0, "repeat_last_n": 64, "n_predict": null
})";

void refuse_unsupported(const Field& body) {
    static const OrderedJson neutral = parse_ordered_json(unsupported_fields, "the unsupported fields");
    for (const auto& [key, value] : neutral.items()) {
        if (const Field field = body[key]; field && field.json() != value)
            throw field.unsupported(fmt::format("'{}'; leave it out", key));
    }
    if (const Field call = body["function_call"]; call && call.json() != "none" && call.json() != "auto")
        throw call.unsupported("'function_call'; use 'tools' and 'tool_choice'");
}

Field either(const Field& first, const Field& second) {
    return first ? first : second;
}

Field max_tokens_field(const Field& body) {
    return either(body["max_completion_tokens"], body["max_tokens"]);
}

void read_shape(const Field& body, AnswerRules& rules) {
    if (const Field format = body["response_format"])
        read_format(format["type"], either(format["json_schema"], format), rules);
    rules.grammar = body["grammar"].text("");
    const Field schema = body["json_schema"];
    if (std::ranges::count(std::array{rules.schema.has_value(), !rules.grammar.empty(), !!schema}, true) >
        1) {
        throw ApiError(400, "give only one of 'response_format', 'json_schema' and 'grammar'",
                       "invalid_value", schema ? "json_schema" : "grammar");
    }
    if (schema) rules.schema.emplace(schema.object());
}

void read_shared_fields(const Field& body, const Prompter& prompter, Decoding& decoding, AnswerRules& rules) {
    refuse_unsupported(body);
    read_sampling(body, prompter, decoding);
    decoding.choices = body["n"].whole(1, max_choices, 1);
    if (body["best_of"].whole(1, max_choices, decoding.choices) != decoding.choices)
        throw body["best_of"].unsupported("a 'best_of' other than 'n'");
    read_shape(body, rules);
    rules.stops = read_stops(body["stop"]);
}

// A tool, a call of one and a choice of one all have this form.
Field function_of(const Field& field) {
    if (const std::string type = field["type"].text("function"); type != "function")
        throw field.unsupported(fmt::format("tools of the type '{:.40}' here, only functions", type));
    return field["function"];
}

ToolCall read_past_call(const Field& call) {
    const Field function = function_of(call);
    const Field arguments = function["arguments"];
    // Ollama's clients send the object itself.
    return {call["id"].text(""), function["name"].text(),
            arguments.json().is_object() ? dump_ordered_json(arguments.json()) : arguments.text("{}")};
}

ChatMessage read_chat_message(const Field& field) {
    if (field["role"].json() == "function" || field["function_call"])
        throw field.unsupported("the older 'function' messages; use 'tool_calls' and the role 'tool'");
    if (field["audio"]) throw field.unsupported("audio");
    ChatMessage message{field["role"].one_of({"system", "developer", "user", "assistant", "tool"})};
    if (message.role == "developer") message.role = "system";
    message.name = field["name"].text("");
    const Field content = field["content"];
    if (message.role != "assistant") {
        message.content = read_content(content);
        if (message.role == "tool") message.call_id = field["tool_call_id"].text("");
        return message;
    }
    message.content = content ? read_content(content) : field["refusal"].text("");
    message.reasoning = either(field["reasoning_content"], field["reasoning"]).text("");
    for (const Field& call : field["tool_calls"].items()) message.calls.push_back(read_past_call(call));
    return message;
}

void read_chat_messages(const Field& body, Conversation& conversation) {
    const Field messages = body["messages"];
    if (!messages.json().is_array() || messages.json().empty())
        throw messages.invalid("a list of at least one message");
    for (const Field& message : messages.items()) conversation.messages.push_back(read_chat_message(message));
    const Field continues = body["continue_final_message"];
    const Field opens = body["add_generation_prompt"];
    conversation.continues_last = continues.flag();
    conversation.opens_turn = opens.flag(!conversation.continues_last);
    if (!conversation.continues_last) return;
    if (conversation.opens_turn) throw opens.invalid("false with 'continue_final_message'");
    if (!conversation.messages.back().calls.empty())
        throw continues.invalid("false when the last message has tool calls");
}

void read_chat_tools(const Field& body, ChatRequest& chat) {
    std::vector<Tool> tools;
    for (const Field& tool : body["tools"].items()) tools.push_back(read_tool(function_of(tool)));
    offer_tools(std::move(tools), chat);
    chat.rules.parallel_calls = body["parallel_tool_calls"].flag(true);

    const Field choice = body["tool_choice"];
    if (!choice.json().is_object()) return choose_tools(choice, read_tool_mode(choice), {}, chat);
    if (choice["type"].json() != "allowed_tools") {
        // OpenAI answers with exactly one call of it.
        chat.rules.parallel_calls = false;
        return choose_tools(choice, ToolChoice::required, {function_of(choice)["name"].text()}, chat);
    }
    const Field allowed = choice["allowed_tools"];
    std::vector<std::string> names;
    for (const Field& tool : allowed["tools"].items()) names.push_back(function_of(tool)["name"].text());
    if (names.empty()) throw allowed["tools"].invalid("a list of at least one tool");
    choose_tools(choice, read_tool_mode(allowed["mode"]), names, chat);
}

// Beside OpenAI's field, these are OpenRouter's `reasoning`, Anthropic's `thinking`, which DeepSeek's and
// GLM's clients send here too, and the flat names of Qwen's API, llama.cpp and vLLM.
Thinking read_chat_thinking(const Field& body) {
    const Field reasoning = body["reasoning"];
    const Field block = body["thinking"];
    Thinking thinking{.effort = either(body["reasoning_effort"], reasoning["effort"]).text("")};
    if (const Field enabled = either(body["enable_thinking"], reasoning["enabled"]))
        thinking.enabled = enabled.flag();
    if (block["type"]) thinking.enabled = block["type"].text() != "disabled";
    for (const Field& budget : {reasoning["max_tokens"], block["budget_tokens"], body["thinking_budget"],
                                body["thinking_budget_tokens"], body["thinking_token_budget"]}) {
        if (const int64_t tokens = budget.whole(-1, INT32_MAX, -1); tokens >= 0) thinking.budget = tokens;
    }
    return thinking;
}

int read_chat_logprobs(const Field& body) {
    const auto count = static_cast<int>(body["top_logprobs"].whole(0, max_logprobs, 0));
    if (body["logprobs"].flag()) return count;
    if (count > 0) throw body["logprobs"].invalid("true when 'top_logprobs' is given");
    return -1;
}

TextPrompt read_text_prompt(const Field& body, const Field& field, const TextRequest& request,
                            const Prompter& prompter) {
    TextPrompt prompt;
    // A prompt that is only scored may fill the context.
    const auto check_length = [&](int64_t tokens) {
        if (request.max_tokens > 0 || tokens != prompter.context()) prompter.check_length(tokens, "prompt");
    };
    if (field.json().is_string()) {
        prompt.text = field.text();
        const bool add_start = body["add_special_tokens"].flag(true);
        prompt.tokens = request.max_tokens > 0 ? prompter.encode(prompt.text, add_start, "prompt")
                                               : prompter.tokenize(prompt.text, add_start, "prompt");
        check_length(std::ssize(prompt.tokens));
        return prompt;
    }
    if (!field.json().is_array()) throw field.invalid("text, token ids, or a list of either");
    check_length(std::ssize(field.json()));
    for (const Field& id : field.items()) {
        prompt.tokens.push_back(read_token(id, prompter));
        if (request.echoes) prompt.text += prompter.text_pieces()[prompt.tokens.back()];
    }
    return prompt;
}

}  // namespace

ChatRequest read_chat_request(const Field& body, const Prompter& prompter) {
    ChatRequest chat;
    read_shared_fields(body, prompter, chat, chat.rules);
    if (body["echo"].flag()) throw body["echo"].unsupported("'echo' in chats");
    if (const Field adds = body["add_special_tokens"]; adds.flag())
        throw adds.unsupported("'add_special_tokens' in chats, whose template adds them");
    chat.max_tokens = read_max_tokens(max_tokens_field(body));
    chat.sampling.logprobs = read_chat_logprobs(body);
    read_chat_tools(body, chat);
    read_chat_messages(body, chat.conversation);
    set_variables(body, read_chat_thinking(body), chat.conversation);
    return chat;
}

TextRequest read_text_request(const Field& body, const Prompter& prompter) {
    TextRequest text;
    read_shared_fields(body, prompter, text, text.rules);
    if (!body["tools"].json().empty()) throw body["tools"].unsupported("'tools' without a chat");
    // OpenAI's older endpoint stops after 16 tokens unless it is told otherwise.
    text.max_tokens = read_max_tokens(max_tokens_field(body), 16, 0);
    text.echoes = body["echo"].flag();
    if (const Field logprobs = body["logprobs"]; logprobs.json() != false)
        text.sampling.logprobs = static_cast<int>(logprobs.whole(0, max_logprobs, -1));

    const Field prompt = body["prompt"];
    if (!prompt.json().is_array() || prompt.json().empty() || prompt.json().front().is_number()) {
        text.prompts.push_back(read_text_prompt(body, prompt, text, prompter));
        return text;
    }
    if (std::ssize(prompt.json()) * text.choices > max_choices) {
        throw ApiError(400, fmt::format("the prompts times 'n' must be at most {}", max_choices),
                       "invalid_value", "prompt");
    }
    for (const Field& each : prompt.items())
        text.prompts.push_back(read_text_prompt(body, each, text, prompter));
    return text;
}

}  // namespace inspan
