// Python's methods of text and dictionaries, and the functions that transformers provides.
#include <algorithm>
#include <ctime>

#include "base/strings.h"
#include "chat/jinja/builtins.h"

namespace inspan::jinja {
namespace {

// All that Python's str.isspace accepts.
constexpr std::string_view whitespace =
    " \t\n\r\f\v\x1c\x1d\x1e\x1f\u0085\u00a0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008"
    "\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000";
constexpr size_t npos = std::string_view::npos;

bool starts_with_any(std::string_view text, std::string_view characters) {
    if (characters.size() > whitespace.size()) Budget::check_time();
    return !text.empty() && find_text(characters, text.substr(0, character_size(text))) != npos;
}

// `part` is a view into the bytes of `whole`.
MarkedText part_of(const MarkedText& whole, std::string_view part) {
    return whole.substr(std::to_address(part.begin()) - whole.bytes().data(), part.size());
}

MarkedText strip(const MarkedText& whole, std::string_view characters, bool left, bool right) {
    std::string_view text = whole.bytes();
    while (left && starts_with_any(text, characters)) text.remove_prefix(character_size(text));
    while (right && !text.empty()) {
        size_t last = text.size() - 1;
        while (last > 0 && (text[last] & 0xC0) == 0x80) --last;
        if (!starts_with_any(text.substr(last), characters)) break;
        text = text.substr(0, last);
    }
    return part_of(whole, text);
}

List split_words(const MarkedText& whole, int64_t most_cuts) {
    std::string_view text = whole.bytes();
    List words;
    for (;;) {
        while (starts_with_any(text, whitespace)) text.remove_prefix(character_size(text));
        if (text.empty()) return words;
        size_t end = std::ssize(words) == most_cuts ? text.size() : 0;
        while (end < text.size() && !starts_with_any(text.substr(end), whitespace))
            end += character_size(text.substr(end));
        words.emplace_back(part_of(whole, text.substr(0, end)));
        text.remove_prefix(end);
    }
}

List split_at(const MarkedText& whole, const std::string& separator, int64_t most_cuts) {
    std::string_view text = whole.bytes();
    if (separator.empty()) throw bad_input("cannot split at an empty separator");
    List pieces;
    while (std::ssize(pieces) != most_cuts) {
        const size_t at = find_text(text, separator);
        if (at == npos) break;
        pieces.emplace_back(part_of(whole, text.substr(0, at)));
        text.remove_prefix(at + separator.size());
    }
    pieces.emplace_back(part_of(whole, text));
    return pieces;
}

// There is no search from the right in linear time, so this splits the mirror image.
List split_from_right(const MarkedText& whole, const std::string& separator, int64_t most_cuts) {
    const auto mirrored = [](std::string_view of) { return std::string(of.rbegin(), of.rend()); };
    List pieces = split_at(mirrored(whole.bytes()), mirrored(separator), most_cuts);
    std::ranges::reverse(pieces);
    size_t at = 0;
    for (Value& piece : pieces) {
        piece = whole.substr(at, piece.text().size());
        at += piece.text().size() + separator.size();
    }
    return pieces;
}

std::string capitalise(const std::string& text, bool every_word) {
    std::string result = lower(text);
    for (size_t i = 0; i < result.size(); ++i) {
        const bool starts =
            i == 0 || (every_word && std::isalpha(static_cast<unsigned char>(result[i - 1])) == 0);
        if (starts) result[i] = static_cast<char>(std::toupper(static_cast<unsigned char>(result[i])));
    }
    return result;
}

// `bytes` are those of `text` in another case.
MarkedText in_place_of(const MarkedText& text, const std::string& bytes) {
    size_t end = 0;
    return text.changed([&](std::string_view run) {
        end += run.size();
        return bytes.substr(end - run.size(), run.size());
    });
}

MarkedText format_fields(const MarkedText& pattern, const List& values) {
    const List pieces = split_at(pattern, "{}", std::ssize(values));
    MarkedText result = pieces.front().marked();
    for (size_t i = 1; i < pieces.size(); ++i) append(result, values[i - 1].str() + pieces[i].marked());
    return result;
}

Value text_method(std::string_view name, const MarkedText& marked, const Arguments& arguments) {
    const std::string& text = marked.bytes();
    const Value first = arguments.get(0, "sep");
    if (name == "strip" || name == "lstrip" || name == "rstrip") {
        return strip(marked, first.is_absent() ? whitespace : first.text(), name != "rstrip",
                     name != "lstrip");
    }
    if (name == "split" || name == "rsplit") {
        const int64_t most_cuts = arguments.get(1, "maxsplit", int64_t{-1}).integer();
        if (first.is_absent()) return split_words(marked, most_cuts);
        return (name == "split" ? split_at : split_from_right)(marked, first.text(), most_cuts);
    }
    if (name == "startswith" || name == "endswith") {
        return std::ranges::any_of(
            first.as<List>() != nullptr ? first.items() : List{first}, [&](const Value& part) {
                return name == "startswith" ? text.starts_with(part.text()) : text.ends_with(part.text());
            });
    }
    if (name == "replace") {
        const List pieces = split_at(marked, first.text(), arguments.get(2, "count", int64_t{-1}).integer());
        return apply_filter("join", pieces, {{arguments.get(1, "new")}});
    }
    if (name == "find") {
        const size_t at = find_text(text, first.text());
        return at == npos ? Value(int64_t{-1}) : apply_filter("length", text.substr(0, at), {});
    }
    if (name == "count") return int64_t{std::ssize(split_at(marked, first.text(), -1)) - 1};
    if (name == "join") return apply_filter("join", first, {{marked}});
    if (name == "format") return format_fields(marked, arguments.positional);
    if (name == "lower") return in_place_of(marked, lower(text));
    if (name == "upper") return in_place_of(marked, upper(text));
    if (name == "title" || name == "capitalize")
        return in_place_of(marked, capitalise(text, name == "title"));
    throw bad_input("the text method '{:.40}' is not supported", name);
}

List range(const List& bounds) {
    if (bounds.empty()) throw bad_input("range needs a bound");
    const double stop = bounds[bounds.size() > 1 ? 1 : 0].number();
    const double step = bounds.size() > 2 ? bounds[2].number() : 1;
    Value next = bounds.size() > 1 ? bounds[0] : Value(int64_t{0});
    // The same limit as Jinja's sandbox.
    if (step == 0 || (stop - next.number()) / step > 100'000)
        throw bad_input("a range is longer than the limit of 100000");
    List numbers;
    for (; step > 0 ? next.number() < stop : next.number() > stop;
         next = apply_operator("+", next, bounds.size() > 2 ? bounds[2] : Value(int64_t{1}))) {
        numbers.emplace_back(next.integer());
    }
    return numbers;
}

std::string format_now(const std::string& pattern) {
    const std::time_t now = std::time(nullptr);
    std::tm local{};
    std::string text(256, '\0');
    text.resize(std::strftime(text.data(), text.size(), pattern.c_str(), localtime_r(&now, &local)));
    return text;
}

}  // namespace

Value apply_method(std::string_view name, const Value& object, const Arguments& arguments) {
    if (const auto* text = object.as<MarkedText>()) return text_method(name, *text, arguments);
    if (const auto* entries = object.as<Dict>()) {
        if (name == "keys") return object.items();
        if (name == "get") {
            const Value found = object.at(arguments.get(0, "key"));
            return found.is_defined() ? found : arguments.get(1, "default", None{});
        }
        List listed;
        for (const auto& [key, value] : *entries)
            listed.push_back(name == "items" ? Value(List{key, value}) : value);
        if (name == "items" || name == "values") return listed;
    }
    throw bad_input("{:.40} has no method '{:.40}'", object.repr(), name);
}

bool is_mutation(std::string_view name) {
    return name == "append" || name == "extend" || name == "pop" || name == "update";
}

Value apply_mutation(std::string_view name, Value& object, const Arguments& arguments) {
    const Value first = arguments.get(0, "");
    if (object.as<List>() != nullptr && (name == "append" || name == "extend")) {
        object = apply_operator("+", object, name == "append" ? List{first} : first.items());
        return None{};
    }
    if (object.as<List>() != nullptr && name == "pop") {
        List items = object.items();
        const int64_t index = first.is_defined() ? first.integer() : -1;
        Value item = object.at(index);
        if (!item.is_defined()) throw bad_input("a list of {} has no item {} to pop", items.size(), index);
        items.erase((index < 0 ? items.end() : items.begin()) + index);
        object = std::move(items);
        return item;
    }
    if (object.as<Dict>() == nullptr || name != "update") return apply_method(name, object, arguments);
    Dict entries = *object.as<Dict>();
    for (const Value& key : first.items()) set_entry(entries, key, first.at(key));
    for (const auto& [key, value] : arguments.named) set_entry(entries, key, value);
    object = std::move(entries);
    return None{};
}

bool is_function(std::string_view name) {
    return name == "range" || name == "namespace" || name == "dict" || name == "strftime_now" ||
           name == "raise_exception";
}

Value apply_function(std::string_view name, const Arguments& arguments) {
    if (name == "range") return range(arguments.positional);
    if (name == "dict") return arguments.named;
    if (name == "namespace") return Namespace{std::make_shared<Dict>(*Value(arguments.named).as<Dict>())};
    if (name == "strftime_now") return format_now(arguments.get(0, "format").text());
    if (name == "raise_exception") throw bad_input("{:.300}", arguments.get(0, "message").str().bytes());
    throw bad_input("the function '{:.40}' is not defined", name);
}

}  // namespace inspan::jinja
