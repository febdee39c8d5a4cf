#include "server/api/responses_tools.h"

#include "server/api/common_fields.h"
#include "server/api/history.h"

namespace inspan {
namespace {

// Every tool repeats it, so it is bounded before it is copied.
constexpr size_t most_namespace_bytes = 64;

std::string join_names(const std::string& space, const std::string& name) {
    return space + (space.empty() || space.ends_with("__") ? "" : "__") + name;
}

Tool custom_as_function(const Field& tool) {
    std::string description = "The tool's whole input, as plain text.";
    const Field format = tool["format"];
    if (format["type"].one_of({"text", "grammar"}, "text") == "grammar") {
        description += fmt::format(" It must follow this {} grammar:\n{}",
                                   format["syntax"].one_of({"lark", "regex"}), format["definition"].text());
    }
    const char* key = ResponsesTools::custom_argument;
    return {tool["name"].text(),
            tool["description"].text(""),
            {{"type", "object"},
             {"properties", {{key, {{"type", "string"}, {"description", description}}}}},
             {"required", {key}},
             {"additionalProperties", false}}};
}

}  // namespace

std::string ResponsesTools::flat_name(const Field& reference) {
    if (reference["type"].text("").starts_with(search_name)) return search_name;
    return join_names(reference["namespace"].text(""), reference["name"].text());
}

// Codex offers web search with every request, and works without it. Deferred tools are shown from the start,
// so the server has none to search for.
bool ResponsesTools::is_left_out(const Field& tool) {
    const std::string type = tool["type"].text();
    return type.starts_with("web_search") || (type == search_name && tool["execution"].json() != "client");
}

std::vector<std::string> ResponsesTools::add(const Field& list, bool may_repeat) {
    std::vector<std::string> names;
    for (const Field& tool : list.items()) {
        if (is_left_out(tool)) continue;
        if (tool["type"].json() != "namespace") {
            names.push_back(add_one(tool, "", "", may_repeat));
            continue;
        }
        const std::string space = tool["name"].text();
        if (space.size() > most_namespace_bytes)
            throw tool["name"].invalid(fmt::format("at most {} bytes long", most_namespace_bytes));
        // It can be long, so only the first tool carries it.
        std::string remark = tool["description"].text("");
        if (!remark.empty()) remark = fmt::format("About all {} tools: {}", space, remark);
        for (const Field& member : tool["tools"].items())
            names.push_back(add_one(member, space, std::exchange(remark, ""), may_repeat));
    }
    return names;
}

ResponsesTools::Origin ResponsesTools::origin(const std::string& flat_name) const {
    const auto found = origins_.find(flat_name);
    return found == origins_.end() ? Origin{Kind::function, flat_name} : found->second;
}

std::string ResponsesTools::add_one(const Field& tool, const std::string& space, std::string_view remark,
                                    bool may_repeat) {
    const std::string type = tool["type"].text();
    Kind kind = Kind::function;
    Tool function;
    if (type == "function") {
        function = read_tool(tool);
    } else if (type == "custom") {
        kind = Kind::custom;
        function = custom_as_function(tool);
    } else if (type == search_name) {
        kind = Kind::search;
        function = {search_name, tool["description"].text(""), tool["parameters"].object()};
    } else {
        throw tool.unsupported(
            fmt::format("tools of the type '{:.40}', only those that the client runs", type));
    }
    std::string name = join_names(space, function.name);
    const bool is_new = origins_.try_emplace(name, Origin{kind, function.name, space}).second;
    function.name = name;
    append_line(function.description, remark);
    if (is_new || !may_repeat) functions_.push_back(std::move(function));
    return name;
}

}  // namespace inspan
