#include "server/api/anthropic_request.h"

#include <map>
#include <set>

#include "server/api/history.h"

namespace inspan {
namespace {

// Claude Code opens its system prompt with such a line. It changes, and no later token could be reused.
std::string without_billing_header(const std::string& text) {
    if (!text.starts_with("x-anthropic-billing-header:")) return text;
    const size_t end = text.find('\n');
    return end == text.npos ? "" : text.substr(end + 1);
}

std::string read_system_prompt(const Field& system) {
    if (system.json().is_string()) return without_billing_header(system.text());
    std::string text;
    for (const Field& block : system.items()) {
        block["type"].one_of({"text"});
        append_line(text, without_billing_header(block["text"].text()));
    }
    return text;
}

// Of a block that is no call, result or thought.
std::string read_block(const Field& block, bool is_from_tool) {
    const std::string type = block["type"].text();
    if (type == "text") return block["text"].text();
    if (type == "tool_reference") return fmt::format("The tool {} is available.", block["tool_name"].text());
    const Field source = block["source"];
    std::string text = block["title"].text("");
    if (type == "search_result") {
        append_line(text, source.text());
        append_line(text, read_content(block["content"]));
    } else if (type == "document" && (source["type"].json() == "text" || source["content"])) {
        append_line(text, block["context"].text(""));
        append_line(text, source["content"] ? read_content(source["content"]) : source["data"].text());
    } else if (is_from_tool && (type == "image" || type == "document")) {
        append_line(text, unreadable_note);
    } else {
        throw block.unsupported(fmt::format("content of the type '{:.40}', only text", type));
    }
    return text;
}

ChatMessage read_tool_result(const Field& block) {
    const Field content = block["content"];
    ChatMessage result{.role = "tool", .call_id = block["tool_use_id"].text()};
    if (content.json().is_array()) {
        for (const Field& part : content.items()) append_line(result.content, read_block(part, true));
    } else {
        result.content = content.text("");
    }
    // Templates have no other place for it.
    if (block["is_error"].flag()) result.content.insert(0, "Error: ");
    return result;
}

class AnthropicReader {
public:
    explicit AnthropicReader(const Field& body) : body_(body) {}

    ChatRequest read(const Prompter& prompter) {
        for (const char* key : {"mcp_servers", "container"}) {
            if (!body_[key].json().empty()) throw body_[key].unsupported(fmt::format("'{}'", key));
        }
        read_sampling(body_, prompter, request_);
        request_.max_tokens = read_max_tokens(body_["max_tokens"], INT32_MAX, 0);
        request_.rules.stops = read_stops(body_["stop_sequences"]);
        for (const Field& tool : body_["tools"].items()) add_tool(tool, false);
        read_output_settings();
        read_messages();
        std::erase_if(tools_, [&](const Tool& tool) { return removed_.contains(tool.name); });
        offer_tools(std::move(tools_), request_);
        read_tool_choice();
        set_variables(body_, thinking_, request_.conversation);
        return std::move(request_);
    }

private:
    std::vector<ChatMessage>& messages() { return request_.conversation.messages; }

    void add_tool(const Field& tool, bool may_replace) {
        const std::string type = tool["type"].text("custom");
        // Deferred tools are shown from the start, so there are none to search for.
        if (type.starts_with("tool_search_tool_")) return;
        // Claude Code asks for a search in a request of its own. Without the tool, the model would invent
        // hits.
        if (type != "custom")
            throw tool.unsupported(fmt::format("tools of the type '{:.40}', only your own", type));
        Tool defined = read_tool(tool, "input_schema");
        const auto [place, is_new] = places_.try_emplace(defined.name, tools_.size());
        if (is_new || !may_replace)
            tools_.push_back(std::move(defined));
        else
            tools_[place->second] = std::move(defined);
    }

    void read_output_settings() {
        const Field thinking = body_["thinking"];
        if (thinking) {
            thinking_.enabled =
                thinking["type"].one_of({"enabled", "adaptive", "between_tools", "disabled"}) != "disabled";
        }
        if (thinking["budget_tokens"]) thinking_.budget = thinking["budget_tokens"].whole(0, INT32_MAX);
        const Field config = body_["output_config"];
        thinking_.effort = config["effort"].text("");
        // The second is the field's name in the beta.
        if (const Field format = config["format"] ? config["format"] : body_["output_format"])
            read_format(format["type"], format, request_.rules);
        // This API promises that the output fits.
        request_.rules.strict_schema = true;
    }

    void read_tool_choice() {
        const Field choice = body_["tool_choice"];
        if (!choice) return;
        const std::string type = choice["type"].one_of({"auto", "any", "tool", "none"});
        std::vector<std::string> names;
        if (type == "tool") names.push_back(choice["name"].text());
        using enum ToolChoice;
        choose_tools(choice, type == "auto" ? automatic : type == "none" ? none : required, names, request_);
        request_.rules.parallel_calls = !choice["disable_parallel_tool_use"].flag();
    }

    void read_messages() {
        if (std::string system = read_system_prompt(body_["system"]); !system.empty())
            messages().push_back({"system", std::move(system)});
        const size_t first = messages().size();
        for (const Field& message : body_["messages"].items()) {
            const std::string role = message["role"].one_of({"user", "assistant", "system"});
            const Field content = message["content"];
            if (const Field effort = message["output_config"]["effort"]) thinking_.effort = effort.text();
            if (content.json().is_array())
                read_blocks(role, content);
            else
                append_line(turn_of(role, messages()).content, content.text());
        }
        if (messages().size() > first && is_blank_answer(messages().back())) messages().pop_back();
        if (messages().size() == first) throw body_["messages"].invalid("a list of at least one message");
        const ChatMessage& last = messages().back();
        request_.conversation.continues_last = last.role == "assistant" && last.calls.empty();
    }

    static bool is_blank_answer(const ChatMessage& message) {
        return message.role == "assistant" && message.content.empty() && message.calls.empty();
    }

    void read_blocks(const std::string& role, const Field& blocks) {
        // Results must follow their calls, wherever they stand among the blocks.
        bool has_results = false;
        for (const Field& block : blocks.items()) {
            if (role != "user" || block["type"].json() != "tool_result") continue;
            messages().push_back(read_tool_result(block));
            has_results = true;
        }
        for (const Field& block : blocks.items()) {
            const std::string type = block["type"].text();
            // Only Anthropic can read what it has redacted.
            if (type == "redacted_thinking" || (type == "tool_result" && role == "user")) continue;
            ChatMessage& turn = turn_of(role, messages());
            if (type == "thinking" && role == "assistant") {
                append_line(turn.reasoning, block["thinking"].text());
            } else if (type == "tool_use" && role == "assistant") {
                const Field input = block["input"];
                turn.calls.push_back({block["id"].text(), block["name"].text(),
                                      input ? dump_ordered_json(input.object()) : "{}"});
            } else if (type == "tool_addition" || type == "tool_removal") {
                append_line(turn.content, change_tools(block["tool"], type == "tool_addition"));
            } else if (type == "thinking" || type == "tool_use" || type == "tool_result") {
                throw block["type"].invalid(
                    fmt::format("one that a message of the role '{}' can hold", role));
            } else {
                // Claude Code puts a file that a tool has read beside the result.
                append_line(turn.content, read_block(block, has_results));
            }
        }
    }

    // Returns what the model is told.
    std::string change_tools(const Field& tool, bool adds) {
        const Field definition = tool["definition"];
        if (definition) add_tool(definition, true);
        const std::string name = (definition ? definition : tool)["name"].text();
        if (adds)
            removed_.erase(name);
        else
            removed_.insert(name);
        return fmt::format("The tool {} is {}available.", name, adds ? "" : "no longer ");
    }

    const Field& body_;
    ChatRequest request_;
    Thinking thinking_;
    std::vector<Tool> tools_;
    std::map<std::string, size_t> places_;  // in tools_
    std::set<std::string> removed_;
};

}  // namespace

ChatRequest read_anthropic_request(const Field& body, const Prompter& prompter) {
    return AnthropicReader(body).read(prompter);
}

}  // namespace inspan
