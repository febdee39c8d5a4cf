#include "server/api/completion_request.h"

#include <random>

#include "base/error.h"
#include "base/strings.h"
#include "server/api_error.h"

namespace inspan {
namespace {

constexpr int64_t max_choices = 128;
constexpr int64_t max_stops = 32;
constexpr int64_t max_stop_bytes = 256;
constexpr int64_t max_biases = 1024;
constexpr int64_t max_logprobs = 20;

// Fields of OpenAI, vLLM and llama.cpp that would change the answer, each with the value that does not.
constexpr const char* unsupported_fields = R"({
    "tools": [], "functions": [], "audio": null, "modalities": ["text"], "web_search_options": null,
    "reasoning_effort": null, "verbosity": "medium", "suffix": "", "documents": [],
    "chat_template": null, "add_generation_prompt": true, "continue_final_message": false,
    "add_special_tokens": null, "skip_special_tokens": true, "include_stop_str_in_output": false,
    "truncate_prompt_tokens": null, "prompt_logprobs": null, "prompt_embeds": null, "min_tokens": 0,
    "use_beam_search": false, "length_penalty": 1, "bad_words": [], "allowed_token_ids": null,
    "guided_json": null, "guided_regex": null, "guided_choice": null, "guided_grammar": null,
    "structured_outputs": null, "grammar": "", "json_schema": null, "images": [], "image_data": [], "lora": [],
    "mirostat": 0, "typical_p": 1, "tfs_z": 1, "top_a": 0, "dry_multiplier": 0, "xtc_probability": 0,
    "dynatemp_range": 0, "repeat_last_n": 64, "n_predict": null
})";

ApiError invalid(const std::string& field, std::string_view wanted, const Json& found) {
    return {400, fmt::format("'{}' must be {}, not {:.60}", field, wanted, dump_json(found)), "invalid_value",
            field};
}

ApiError unsupported(const std::string& field, std::string_view what) {
    return {400, fmt::format("inspan does not support {}", what), "unsupported_parameter", field};
}

// JavaScript and Python clients may write a whole number as 5.0.
int64_t whole(const Json& value, const std::string& field, int64_t least, int64_t most) {
    const double number = value.is_number() ? value.get<double>() : NAN;
    if (number == std::floor(number) && number >= static_cast<double>(least) &&
        number <= static_cast<double>(most))
        return static_cast<int64_t>(number);
    throw invalid(field, fmt::format("a whole number from {} to {}", least, most), value);
}

float real(const Json& value, const std::string& field, double least, double most) {
    if (value.is_number() && value >= least && value <= most) return value.get<float>();
    throw invalid(field, fmt::format("a number from {} to {}", least, most), value);
}

std::string text_of(const Json& value, const std::string& field) {
    if (!value.is_string()) throw invalid(field, "text", value);
    return value.get<std::string>();
}

Fields object_of(const Json& value, const std::string& field) {
    if (!value.is_object() && !value.is_null()) throw invalid(field, "an object", value);
    return {value, field};
}

// Parts are joined by newlines, as vLLM and llama.cpp join them.
std::string read_content(const Json& content, const std::string& field) {
    if (!content.is_array()) return text_of(content, field);
    std::string joined;
    for (size_t i = 0; i < content.size(); ++i) {
        const std::string name = fmt::format("{}[{}]", field, i);
        const Fields part = object_of(content[i], name);
        if (const std::string type = text_of(part.value("type"), name + ".type"); type != "text")
            throw unsupported(name, fmt::format("content of the type '{:.40}', only text", type));
        joined.append(i > 0 ? "\n" : "").append(text_of(part.value("text"), name + ".text"));
    }
    return joined;
}

ChatMessage read_message(const Json& json, const std::string& field) {
    const Fields fields = object_of(json, field);
    ChatMessage message{text_of(fields.value("role"), field + ".role")};
    if (message.role == "developer") message.role = "system";
    if (message.role == "tool" || message.role == "function" || !fields.value("tool_calls").empty() ||
        fields.has("function_call"))
        throw unsupported(field, "tools");
    if (fields.has("audio")) throw unsupported(field, "audio");
    if (message.role != "system" && message.role != "user" && message.role != "assistant")
        throw invalid(field + ".role", "system, developer, user or assistant", message.role);
    if (fields.has("content") || message.role != "assistant")
        message.content = read_content(fields.value("content"), field + ".content");
    for (const char* key : {"name", "reasoning_content"}) {
        if (fields.has(key)) message.extras.emplace_back(key, text_of(fields.value(key), field + "." + key));
    }
    return message;
}

class Reader {
public:
    Reader(Api api, const Json& body, const Prompter& prompter)
        : fields_(body, "the request"), prompter_(prompter), completion_{api} {}

    CompletionRequest read() {
        refuse_unsupported();
        completion_.stream = flag(fields_, "stream");
        completion_.include_usage =
            flag(object_of(fields_.value("stream_options"), "stream_options"), "include_usage");
        completion_.copies = integer("n", 1, 1, max_choices);
        if (integer("best_of", completion_.copies, 1, max_choices) != completion_.copies)
            throw unsupported("best_of", "a 'best_of' other than 'n'");
        read_sampling();
        read_bias();
        read_logprobs();
        read_format();
        read_stops();
        // OpenAI's older endpoint stops after 16 tokens unless it is told otherwise.
        request_.max_tokens =
            integer(fields_.has("max_completion_tokens") ? "max_completion_tokens" : "max_tokens",
                    completion_.api == Api::text ? 16 : INT32_MAX, 1, INT32_MAX);
        completion_.api == Api::chat ? read_messages() : read_prompts();
        return std::move(completion_);
    }

private:
    int64_t integer(const char* key, int64_t fallback, int64_t least, int64_t most) const {
        return fields_.has(key) ? whole(fields_.value(key), key, least, most) : fallback;
    }

    float number(const char* key, float fallback, double least, double most) const {
        return fields_.has(key) ? real(fields_.value(key), key, least, most) : fallback;
    }

    static bool flag(const Fields& fields, const char* key) {
        if (fields.has(key) && !fields.value(key).is_boolean())
            throw invalid(key, "true or false", fields.value(key));
        return fields.flag(key, false);
    }

    Token token(const Json& value, const std::string& field) const {
        return static_cast<Token>(whole(value, field, 0, std::ssize(prompter_.pieces()) - 1));
    }

    void refuse_unsupported() const {
        static const Json neutral = Json::parse(unsupported_fields);
        for (const auto& [key, value] : neutral.items()) {
            if (fields_.has(key) && fields_.value(key) != value)
                throw unsupported(key, fmt::format("'{}'; leave it out", key));
        }
        for (const char* key : {"tool_choice", "function_call"}) {
            if (fields_.has(key) && fields_.value(key) != "none" && fields_.value(key) != "auto")
                throw unsupported(key, "tools");
        }
    }

    void read_sampling() {
        Sampling& sampling = request_.sampling;
        sampling.temperature = number("temperature", 1, 0, 2);
        sampling.top_k = static_cast<int>(std::max<int64_t>(0, integer("top_k", 0, -1, INT32_MAX)));
        sampling.top_p = number("top_p", 1, 0, 1);
        sampling.min_p = number("min_p", 0, 0, 1);
        sampling.repeat_penalty =
            number("repetition_penalty", number("repeat_penalty", 1, 0.01, 100), 0.01, 100);
        sampling.frequency_penalty = number("frequency_penalty", 0, -2, 2);
        sampling.presence_penalty = number("presence_penalty", 0, -2, 2);
        const Json& seed = fields_.value("seed");
        // llama.cpp's clients send -1 for a random one.
        sampling.seed = seed.is_null() || seed == -1 ? std::random_device()()
                        : seed.is_number_integer()
                            ? seed.get<uint64_t>()
                            : whole(seed, "seed", -(int64_t{1} << 53), int64_t{1} << 53);
    }

    void read_bias() {
        const Json& biases = fields_.value("logit_bias");
        if ((!biases.is_object() && !biases.empty()) || std::ssize(biases) > max_biases)
            throw invalid("logit_bias", fmt::format("an object with at most {} token ids", max_biases),
                          biases);
        for (const auto& [key, bias] : biases.items()) {
            const std::optional<int64_t> id = parse_integer(key);
            request_.sampling.bias.push_back(
                {token(id ? Json(*id) : Json(key), "logit_bias"), real(bias, "logit_bias", -100, 100)});
        }
    }

    void read_logprobs() {
        int& count = request_.sampling.logprobs;
        if (completion_.api == Api::text) {
            count = fields_.value("logprobs") == false
                        ? -1
                        : static_cast<int>(integer("logprobs", -1, 0, max_logprobs));
            if (count >= 0 && flag(fields_, "echo"))
                throw unsupported("echo", "the logprobs of an echoed prompt");
            return;
        }
        if (flag(fields_, "echo")) throw unsupported("echo", "'echo' in chats");
        count = static_cast<int>(integer("top_logprobs", 0, 0, max_logprobs));
        if (flag(fields_, "logprobs")) return;
        if (count > 0)
            throw invalid("logprobs", "true when 'top_logprobs' is given", fields_.value("logprobs"));
        count = -1;
    }

    void read_format() {
        if (!fields_.has("response_format")) return;
        const Fields format = object_of(fields_.value("response_format"), "response_format");
        const Json& type = format.value("type");
        if (type == "text") return;
        if (type == "json_schema" || format.has("schema"))
            throw unsupported("response_format",
                              R"(JSON schemas; {"type": "json_object"} gives valid JSON of any shape)");
        if (type != "json_object") throw invalid("response_format.type", "text or json_object", type);
        if (!prompter_.can_write_json())
            throw unsupported("response_format", "JSON mode with this model's vocabulary");
        request_.sampling.format = Format::json;
    }

    void read_stops() {
        const Json& stops = fields_.value("stop");
        if (stops.is_object() || std::ssize(stops) > max_stops)
            throw invalid("stop", fmt::format("text, or a list of at most {} texts", max_stops), stops);
        // Iterating over one text yields that text.
        for (const Json& stop : stops) {
            if (std::ssize(completion_.stops.emplace_back(text_of(stop, "stop"))) > max_stop_bytes)
                throw invalid("stop", fmt::format("at most {} bytes long", max_stop_bytes), stop);
        }
        if (!flag(fields_, "ignore_eos")) request_.stop_tokens = prompter_.stop_tokens();
        const Json& ids = fields_.value("stop_token_ids");
        if (std::ssize(ids) > max_stops)
            throw invalid("stop_token_ids", fmt::format("at most {} ids", max_stops), ids);
        for (const Json& id : ids) request_.stop_tokens.push_back(token(id, "stop_token_ids"));
    }

    void read_messages() {
        const Json& list = fields_.value("messages");
        if (!list.is_array() || list.empty())
            throw invalid("messages", "a list of at least one message", list);
        std::vector<ChatMessage> messages(list.size());
        for (size_t i = 0; i < list.size(); ++i)
            messages[i] = read_message(list[i], fmt::format("messages[{}]", i));
        const Json& variables = fields_.value("chat_template_kwargs");
        object_of(variables, "chat_template_kwargs");
        std::string prompt = prompter_.render(messages, variables);
        if (request_.sampling.format == Format::json) prompt += direct_answer_opening(prompt);
        completion_.reasoning = opens_reasoning(prompt) ? Reasoning::opened : Reasoning::possible;
        if (completion_.reasoning == Reasoning::opened && request_.sampling.format == Format::json)
            request_.sampling.format = Format::json_after_reasoning;
        const std::vector<Token> tokens = prompter_.encode(prompt, false, "messages");
        request_.boundaries = prompter_.boundaries({messages, variables, prompt, tokens});
        add_choices(tokens, "");
    }

    void read_prompts() {
        const Json& prompt = fields_.value("prompt");
        if (!prompt.is_array() || prompt.empty() || prompt[0].is_number()) return read_prompt(prompt);
        if (std::ssize(prompt) * completion_.copies > max_choices) {
            throw ApiError(400, fmt::format("the prompts times 'n' must be at most {}", max_choices),
                           "invalid_value", "prompt");
        }
        for (const Json& each : prompt) read_prompt(each);
    }

    void read_prompt(const Json& prompt) {
        const bool echoes = flag(fields_, "echo");
        if (prompt.is_string()) {
            const std::string text = text_of(prompt, "prompt");
            return add_choices(prompter_.encode(text, true, "prompt"), echoes ? text : "");
        }
        if (!prompt.is_array()) throw invalid("prompt", "text, token ids, or a list of either", prompt);
        prompter_.check_length(std::ssize(prompt), "prompt");
        std::vector<Token> tokens(prompt.size());
        std::string echo;
        for (size_t i = 0; i < tokens.size(); ++i) {
            tokens[i] = token(prompt[i], "prompt");
            if (echoes) echo += prompter_.pieces()[tokens[i]];
        }
        add_choices(tokens, echo);
    }

    void add_choices(const std::vector<Token>& prompt, const std::string& echo) {
        for (int64_t copy = 0; copy < completion_.copies; ++copy) {
            Request& request = completion_.requests.emplace_back(request_);
            request.prompt = prompt;
            request.max_tokens = std::min(request.max_tokens, prompter_.context() - std::ssize(prompt));
            // Far apart, so that the second choice of one seed is not the first of the next.
            request.sampling.seed += static_cast<uint64_t>(copy) << 48;
            completion_.echoes.push_back(echo);
        }
    }

    Fields fields_;
    const Prompter& prompter_;
    CompletionRequest completion_;
    Request request_;  // what all choices share
};

}  // namespace

CompletionRequest read_completion_request(Api api, const Json& body, const Prompter& prompter) {
    if (!body.is_object()) throw ApiError(400, "the body must be a JSON object");
    return Reader(api, body, prompter).read();
}

}  // namespace inspan
