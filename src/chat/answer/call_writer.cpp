#include "chat/answer/call_writer.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "chat/answer/fixed_text.h"

namespace inspan {
namespace {

OrderedJson parsed_arguments(const ToolCall& call) {
    try {
        if (OrderedJson value = parse_ordered_json(call.arguments, "arguments"); value.is_object())
            return value;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a client's history may hold any text.
    }
    return OrderedJson::object();
}

MarkedText write_in_style(const OrderedJson& value, const JsonStyle& style) {
    if (value.is_string()) return style.quote + MarkedText::literal(value.get<std::string>()) + style.quote;
    if (!value.is_structured()) return dump_ordered_json(value);
    MarkedText text = value.is_object() ? "{" : "[";
    for (const auto& [key, item] : value.items()) {
        if (text.size() > 1) text += ",";
        if (value.is_object()) text += MarkedText::literal(key) + ":";
        text += write_in_style(item, style);
    }
    return std::move(text) + (value.is_object() ? "}" : "]");
}

MarkedText write_in_tags(const OrderedJson& arguments, const ParameterTags& tags) {
    MarkedText text = "\n";
    for (const auto& [key, value] : arguments.items()) {
        text += tags.open + MarkedText::literal(key);
        text += write_pattern(value.is_string() ? tags.before_string : tags.before_other) + tags.padding;
        text += MarkedText::literal(value.is_string() ? value.get<std::string>() : dump_ordered_json(value));
        text += tags.padding + tags.close + "\n";
    }
    return std::move(text) + tags.end;
}

MarkedText write_arguments(const CallSyntax& syntax, const ToolCall& call) {
    if (syntax.parameters) return write_in_tags(parsed_arguments(call), *syntax.parameters);
    if (!syntax.style.bare_keys) return MarkedText::literal(call.arguments.empty() ? "{}" : call.arguments);
    const OrderedJson arguments = parsed_arguments(call);
    return write_in_style(syntax.sorts_keys ? with_sorted_keys(arguments) : arguments, syntax.style);
}

}  // namespace

MarkedText write_calls_in(const CallSyntax& syntax, std::span<const ToolCall> calls) {
    const std::string opening = syntax.openings[0].marker + write_pattern(syntax.openings[0].rest);
    const std::string between = syntax.between.empty() ? "\n" + opening : write_pattern(syntax.between);
    MarkedText text;
    for (size_t i = 0; i < calls.size(); ++i) {
        text += (i == 0 ? opening : between) + MarkedText::literal(calls[i].name);
        text += write_pattern(syntax.after_name[0], std::to_string(i));
        text += write_arguments(syntax, calls[i]);
        text += write_pattern(syntax.tail[0]);
    }
    return calls.empty() ? text : text + write_pattern(syntax.close);
}

OrderedJson with_sorted_keys(const OrderedJson& value) {
    if (!value.is_structured()) return value;
    std::vector<std::pair<std::string, OrderedJson>> items;
    for (const auto& [key, item] : value.items()) items.emplace_back(key, with_sorted_keys(item));
    OrderedJson sorted(value.type());
    if (value.is_array()) {
        for (auto& item : items) sorted.push_back(std::move(item.second));
        return sorted;
    }
    std::ranges::stable_sort(items, {}, [](const auto& item) { return lower(item.first); });
    auto& object = sorted.get_ref<OrderedJson::object_t&>();
    object.reserve(items.size());
    for (auto& [key, item] : items) object.emplace_back(std::move(key), std::move(item));
    return sorted;
}

}  // namespace inspan
