#include "server/api/common_fields.h"

#include <random>
#include <set>

#include "base/strings.h"

namespace inspan {
namespace {

constexpr size_t max_stops = 32;
constexpr size_t max_stop_bytes = 256;
constexpr size_t max_biases = 1024;
constexpr size_t max_tools = 1024;
constexpr size_t max_name_bytes = 128;

// llama.cpp's clients send -1 for a random one.
uint64_t read_seed(const Field& seed) {
    if (!seed || seed.json() == -1) return std::random_device()();
    if (seed.json().is_number_integer()) return seed.json().get<uint64_t>();
    return seed.whole(-(int64_t{1} << 53), int64_t{1} << 53);
}

std::vector<TokenLogit> read_biases(const Field& biases, const Prompter& prompter) {
    if (biases.json().empty()) return {};
    if (!biases.json().is_object() || biases.json().size() > max_biases)
        throw biases.invalid(fmt::format("an object with at most {} token ids", max_biases));
    std::vector<TokenLogit> result;
    for (const auto& [key, bias] : biases.json().items()) {
        const std::optional<int64_t> id = parse_integer(key);
        const OrderedJson token = id ? OrderedJson(*id) : OrderedJson(key);
        result.push_back(
            {read_token({token, biases.name()}, prompter), Field(bias, biases.name()).real(-100, 100)});
    }
    return result;
}

// Every syntax can spell these with no escape.
bool is_tool_name(std::string_view name) {
    return !name.empty() && name.size() <= max_name_bytes && std::ranges::all_of(name, [](unsigned char c) {
        return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.' || c == ':';
    });
}

ApiError bad_tools(const std::string& message) {
    return {400, message, "invalid_value", "tools"};
}

}  // namespace

void read_sampling(const Field& body, const Prompter& prompter, Decoding& decoding) {
    Sampling& sampling = decoding.sampling;
    sampling.temperature = body["temperature"].real(0, 2, 1);
    sampling.top_k = static_cast<int>(std::max<int64_t>(0, body["top_k"].whole(-1, INT32_MAX, 0)));
    sampling.top_p = body["top_p"].real(0, 1, 1);
    sampling.min_p = body["min_p"].real(0, 1, 0);
    sampling.repeat_penalty =
        body["repetition_penalty"].real(0.01, 100, body["repeat_penalty"].real(0.01, 100, 1));
    sampling.frequency_penalty = body["frequency_penalty"].real(-2, 2, 0);
    sampling.presence_penalty = body["presence_penalty"].real(-2, 2, 0);
    sampling.seed = read_seed(body["seed"]);
    sampling.bias = read_biases(body["logit_bias"], prompter);
    decoding.ignores_end = body["ignore_eos"].flag();
    for (const Field& id : body["stop_token_ids"].one_or_items(max_stops))
        decoding.stop_tokens.push_back(read_token(id, prompter));
}

int64_t read_max_tokens(const Field& field, int64_t fallback, int64_t least) {
    return field.json() == -1 ? INT32_MAX : field.whole(least, INT32_MAX, fallback);
}

std::vector<std::string> read_stops(const Field& field) {
    std::vector<std::string> stops;
    for (const Field& stop : field.one_or_items(max_stops)) {
        std::string text = stop.text();
        if (text.size() > max_stop_bytes)
            throw stop.invalid(fmt::format("at most {} bytes long", max_stop_bytes));
        if (!text.empty()) stops.push_back(std::move(text));
    }
    return stops;
}

Token read_token(const Field& field, const Prompter& prompter) {
    return static_cast<Token>(field.whole(0, std::ssize(prompter.pieces()) - 1));
}

// vLLM and llama.cpp also join parts by newlines.
std::string read_content(const Field& field) {
    if (!field.json().is_array()) return field.text();
    std::string joined;
    const char* separator = "";
    for (const Field& part : field.items()) {
        const std::string type = part["type"].text();
        if (type != "text" && type != "input_text" && type != "output_text" && type != "refusal")
            throw part.unsupported(fmt::format("content of the type '{:.40}', only text", type));
        joined.append(std::exchange(separator, "\n"))
            .append(part[type == "refusal" ? "refusal" : "text"].text());
    }
    return joined;
}

Tool read_tool(const Field& definition, std::string_view schema_key) {
    return {definition["name"].text(), definition["description"].text(""), definition[schema_key].object(),
            definition["strict"].flag()};
}

void offer_tools(std::vector<Tool> tools, ChatRequest& request) {
    if (tools.size() > max_tools)
        throw bad_tools(fmt::format("there may be at most {} tools, not {}", max_tools, tools.size()));
    std::set<std::string_view> names;
    for (const Tool& tool : tools) {
        if (!is_tool_name(tool.name)) {
            throw bad_tools(
                fmt::format("a tool's name must be 1 to {} letters, digits or any of _-.:, not '{:.140}'",
                            max_name_bytes, tool.name));
        }
        if (!names.insert(tool.name).second)
            throw bad_tools(fmt::format("two tools are named '{}'", tool.name));
    }
    request.conversation.tools = tools;
    request.rules.tools = std::move(tools);
}

ToolChoice read_tool_mode(const Field& field) {
    const std::string mode = field.one_of({"auto", "none", "required"}, "auto");
    return mode == "auto" ? ToolChoice::automatic : mode == "none" ? ToolChoice::none : ToolChoice::required;
}

void choose_tools(const Field& field, ToolChoice choice, const std::vector<std::string>& names,
                  ChatRequest& request) {
    std::vector<Tool>& tools = request.rules.tools;
    request.rules.choice = choice;
    if (choice == ToolChoice::required && tools.empty())
        throw ApiError(400, fmt::format("'{}' requires a call, but there are no tools", field.name()),
                       "invalid_value", field.name());
    if (names.empty()) return;
    std::set<std::string_view> unmatched(names.begin(), names.end());
    std::erase_if(tools, [&](const Tool& tool) { return unmatched.erase(tool.name) == 0; });
    if (!unmatched.empty()) {
        throw ApiError(400,
                       fmt::format("'{}' names '{:.140}', which is not among the tools", field.name(),
                                   *unmatched.begin()),
                       "invalid_value", field.name());
    }
}

void read_format(const Field& type, const Field& definition, AnswerRules& rules) {
    const std::string kind = type.one_of({"text", "json_object", "json_schema"});
    if (kind == "text") return;
    const Field schema = definition["schema"];
    if (!schema && kind == "json_schema") throw schema.invalid("a JSON schema");
    // llama.cpp's clients give json_object a schema, and an empty one for any object.
    const bool is_any_object = kind == "json_object" && schema.object().empty();
    rules.schema.emplace(is_any_object ? OrderedJson{{"type", "object"}} : schema.object());
    rules.strict_schema = definition["strict"].flag();
}

void set_variables(const Field& body, const Thinking& thinking, Conversation& conversation) {
    OrderedJson& variables = conversation.variables = body["chat_template_kwargs"].object();
    const auto add = [&](const char* name, const OrderedJson& value) {
        if (!variables.contains(name)) variables[name] = value;
    };
    std::optional<bool> enabled = thinking.enabled;
    if (!enabled && (!thinking.effort.empty() || thinking.budget))
        enabled = thinking.effort != "none" && thinking.budget != 0;
    // DeepSeek's and Granite's templates use the second name. A client that gives either has decided.
    if (enabled && !variables.contains("enable_thinking") && !variables.contains("thinking")) {
        add("enable_thinking", *enabled);
        add("thinking", *enabled);
    }
    if (!thinking.effort.empty()) add("reasoning_effort", thinking.effort);
    if (thinking.budget) add("thinking_budget", *thinking.budget);
}

}  // namespace inspan
