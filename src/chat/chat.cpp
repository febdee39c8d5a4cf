#include "chat/chat.h"

#include "chat/jinja/interpreter.h"

namespace inspan {
namespace {

Error template_error(const Error& cause) {
    return bad_input("the model's chat template failed: {}", cause.what());
}

jinja::Value value_of(const Json& json) {
    if (json.is_boolean()) return json.get<bool>();
    if (json.is_number_integer()) return json.get<int64_t>();
    if (json.is_number()) return json.get<double>();
    if (json.is_string()) return json.get<std::string>();
    if (json.is_null()) return jinja::None{};
    jinja::List items;
    jinja::Dict entries;
    for (const auto& [key, item] : json.items()) {
        if (json.is_array()) items.push_back(value_of(item));
        if (json.is_object()) entries.emplace_back(key, value_of(item));
    }
    return json.is_array() ? jinja::Value(std::move(items)) : jinja::Value(std::move(entries));
}

}  // namespace

ChatTemplate::ChatTemplate(std::string_view source, std::string start_text, std::string end_text)
    : start_text_(std::move(start_text)), end_text_(std::move(end_text)) {
    try {
        root_ = jinja::parse(source);
    } catch (const Error& error) {
        throw template_error(error);
    }
}

std::string ChatTemplate::render(std::span<const ChatMessage> messages, const Json& variables) const {
    try {
        jinja::List turns;
        for (const auto& [role, content, extras] : messages) {
            jinja::Dict fields{{"role", role}, {"content", content}};
            for (const auto& [name, text] : extras) {
                fields.emplace_back(name, text);
                // As transformers does, for the templates that read it under this name.
                if (name == "reasoning_content") fields.emplace(fields.begin(), "thinking", text);
            }
            turns.emplace_back(std::move(fields));
        }
        // Later entries replace earlier ones.
        jinja::Dict all{{"tools", jinja::None{}},
                        {"documents", jinja::None{}},
                        {"bos_token", start_text_},
                        {"eos_token", end_text_}};
        for (const auto& [name, value] : variables.items()) all.emplace_back(name, value_of(value));
        all.insert(all.end(), {{"messages", turns}, {"add_generation_prompt", true}});
        return jinja::render(root_, all);
    } catch (const Error& error) {
        throw template_error(error);
    }
}

}  // namespace inspan
