// Jinja's filters.
#include <algorithm>

#include "base/json.h"
#include "base/strings.h"
#include "chat/jinja/builtins.h"

namespace inspan::jinja {
namespace {

Value attribute_of(Value item, const Value& path) {
    if (path.is_absent()) return item;
    if (path.is_whole()) return item.at(path);
    if (path.text().size() > 256) throw bad_input("an attribute's name is longer than the limit of 256");
    for (const std::string& key : split(path.text(), '.')) item = item.at(key);
    return item;
}

Arguments after(const Arguments& arguments, size_t skipped) {
    return {List(arguments.positional.begin() + std::min(skipped, arguments.positional.size()),
                 arguments.positional.end())};
}

Value sort_key(const Value& value) {
    return value.as<std::string>() != nullptr ? Value(lower(value.text())) : value;
}

List sorted(List items, const Value& attribute) {
    const auto key = [&](const Value& item) { return sort_key(attribute_of(item, attribute)); };
    std::stable_sort(items.begin(), items.end(),
                     [&](const Value& a, const Value& b) { return key(a) < key(b); });
    return items;
}

// Python's json.dumps, with the options that transformers passes on.
struct JsonWriter {
    explicit JsonWriter(const Arguments& arguments)
        : ascii(arguments.get(0, "ensure_ascii").truthy()),
          indent(arguments.get(1, "indent")),
          separators(arguments.get(2, "separators")),
          sort_keys(arguments.get(3, "sort_keys").truthy()) {
        if (separators.is_absent()) separators = List{indent.is_absent() ? ", " : ",", ": "};
    }

    void write(const Value& value, int64_t level) {
        const bool is_dict = value.as<Dict>() != nullptr;
        if (!is_dict && value.as<List>() == nullptr) return write_scalar(value);
        List items = (is_dict ? apply_method("items", value, {}) : value).items();
        if (is_dict && sort_keys)
            std::ranges::stable_sort(items, std::less(),
                                     [](const Value& pair) { return pair.at(int64_t{0}); });
        append(text, is_dict ? "{" : "[");
        for (size_t i = 0; i < items.size(); ++i) {
            if (i > 0) append(text, separators.at(int64_t{0}).marked());
            new_line(level + 1);
            if (is_dict) {
                write_scalar(items[i].at(int64_t{0}).str());
                append(text, separators.at(int64_t{1}).marked());
            }
            write(is_dict ? items[i].at(int64_t{1}) : items[i], level + 1);
        }
        if (!items.empty()) new_line(level);
        append(text, is_dict ? "}" : "]");
    }

    void write_scalar(const Value& value) {
        const auto escaped = [&](std::string_view run) {
            const std::string json = Json(run).dump(-1, ' ', ascii, Json::error_handler_t::replace);
            return json.substr(1, json.size() - 2);
        };
        if (const auto* string = value.as<MarkedText>())
            return append(text, "\"" + string->changed(escaped) + "\"");
        if (!value.is_number() && value.as<None>() == nullptr)
            throw bad_input("{} cannot be written as JSON", value.repr());
        append(text, value.is_number() ? lower(value.repr()) : "null");
    }

    void new_line(int64_t level) {
        if (!indent.is_absent())
            append(text, "\n" + apply_operator("*", " ", apply_operator("*", indent, level)).text());
    }

    bool ascii;
    Value indent;
    Value separators;
    bool sort_keys;
    MarkedText text;
};

MarkedText indent(const Value& text, const Arguments& arguments) {
    const Value width = arguments.get(0, "width", int64_t{4});
    const Value margin = width.is_whole() ? apply_operator("*", " ", width) : width;
    const List lines = apply_method("split", text, {{"\n"}}).items();
    MarkedText result;
    for (size_t i = 0; i < lines.size(); ++i) {
        if (i > 0) append(result, "\n");
        if (i == 0 ? arguments.get(1, "first").truthy()
                   : lines[i].truthy() || arguments.get(2, "blank").truthy())
            append(result, margin.marked());
        append(result, lines[i].marked());
    }
    return result;
}

List unique(const List& items) {
    List kept;
    for (const Value& item : items) {
        if (std::ranges::find(kept, sort_key(item), sort_key) == kept.end()) kept.push_back(item);
    }
    return kept;
}

// select, reject, selectattr and rejectattr. Jinja takes anything false for an empty list here.
List select(std::string_view name, const Value& subject, const Arguments& arguments) {
    const size_t skipped = name.ends_with("attr") ? 1 : 0;
    const Value test = arguments.get(skipped, "test");
    List kept;
    for (const Value& item : subject.truthy() ? subject.items() : List()) {
        const Value value = skipped == 1 ? attribute_of(item, arguments.get(0, "attribute")) : item;
        const bool passes = test.is_defined() ? apply_test(test.text(), value, after(arguments, skipped + 1))
                                              : value.truthy();
        if (passes == name.starts_with("select")) kept.push_back(item);
    }
    return kept;
}

List map(const Value& subject, const Arguments& arguments) {
    // Each further 'map' among them is a further level of recursion.
    if (arguments.positional.size() > 8) throw bad_input("the filter 'map' has too many arguments");
    const Arguments named{{}, arguments.named};
    List mapped;
    for (const Value& item : subject.truthy() ? subject.items() : List()) {
        const Value value = arguments.positional.empty()
                                ? attribute_of(item, named.get(0, "attribute"))
                                : apply_filter(arguments.positional[0].text(), item, after(arguments, 1));
        mapped.push_back(value.is_defined() ? value : named.get(0, "default"));
    }
    return mapped;
}

Value list_filter(std::string_view name, List items, const Arguments& arguments) {
    if (name == "first" || name == "last")
        return items.empty() ? Value() : name == "first" ? items.front() : items.back();
    if (name == "sort" || name == "min" || name == "max") {
        items = sorted(std::move(items), arguments.get(2, "attribute"));
        if (name != "sort") return list_filter(name == "min" ? "first" : "last", items, {});
    }
    if (name == "reverse" || (name == "sort" && arguments.get(0, "reverse").truthy()))
        std::ranges::reverse(items);
    if (name != "join") return items;
    const MarkedText separator = arguments.get(0, "d", "").str();
    MarkedText text;
    for (size_t i = 0; i < items.size(); ++i) {
        if (i > 0) append(text, separator);
        append(text, attribute_of(items[i], arguments.get(1, "attribute")).str());
    }
    return text;
}

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, name) > 0;
}

}  // namespace

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
    Budget::check_time();
    if (name == "length" || name == "count") {
        if (const auto* text = subject.as<std::string>())
            return int64_t{std::ranges::count_if(*text, [](char c) { return (c & 0xC0) != 0x80; })};
        return int64_t{subject.as<List>() != nullptr ? std::ssize(*subject.as<List>())
                                                     : std::ssize(subject.items())};
    }
    if (name == "default" || name == "d") {
        const bool missing = arguments.get(1, "boolean").truthy() ? !subject.truthy() : !subject.is_defined();
        return missing ? arguments.get(0, "default_value", "") : subject;
    }
    if (name == "tojson") {
        JsonWriter writer(arguments);
        writer.write(subject, 0);
        return writer.text;
    }
    if (name == "int" || name == "float") {
        const double number =
            subject.is_number() ? subject.number() : parse_number(subject.str().bytes()).value_or(0);
        return name == "float" ? Value(number)
                               : Value(static_cast<int64_t>(std::clamp(number, -0x1p53, 0x1p53)));
    }
    if (name == "string") return subject.str();
    if (name == "safe") return Value::markup(subject.str());
    if (name == "abs") return subject.number() < 0 ? apply_operator("-", int64_t{0}, subject) : subject;
    if (name == "trim") return apply_method("strip", subject.str(), arguments);
    if (name == "indent") return indent(subject.str(), arguments);
    if (name == "items") return subject.is_defined() ? apply_method("items", subject, {}) : List();
    if (name == "dictsort") return sorted(apply_method("items", subject, {}).items(), int64_t{0});
    if (name == "unique") return unique(subject.items());
    if (name == "map") return map(subject, arguments);
    if (is_one_of(name, {"lower", "upper", "title", "capitalize", "replace"}))
        return apply_method(name, subject.str(), arguments);
    if (is_one_of(name, {"select", "reject", "selectattr", "rejectattr"}))
        return select(name, subject, arguments);
    if (is_one_of(name, {"list", "first", "last", "sort", "min", "max", "reverse", "join"}))
        return list_filter(name, subject.items(), arguments);
    throw bad_input("the filter '{:.40}' is not supported", name);
}

}  // namespace inspan::jinja
