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

std::string strip(std::string_view text, std::string_view characters, bool left, bool right) {
    while (left && starts_with_any(text, characters)) text.remove_prefix(character_size(text));
    while (right && !text.empty()) {
        size_t last = text.size() - 1;
        while (last > 0 && (text[last] & 0xC0) == 0x80) --last;
        if (!starts_with_any(text.substr(last), characters)) break;
        text = text.substr(0, last);
    }
    return std::string(text);
}

List split_words(std::string_view text, int64_t most_cuts) {
    List words;
    for (;;) {
        while (starts_with_any(text, whitespace)) text.remove_prefix(character_size(text));
        if (text.empty()) return words;
        size_t end = std::ssize(words) == most_cuts ? text.size() : 0;
        while (end < text.size() && !starts_with_any(text.substr(end), whitespace))
            end += character_size(text.substr(end));
        words.emplace_back(std::string(text.substr(0, end)));
        text.remove_prefix(end);
    }
}

List split_at(std::string_view text, const std::string& separator, int64_t most_cuts) {
    if (separator.empty()) throw bad_input("cannot split at an empty separator");
    List pieces;
    while (std::ssize(pieces) != most_cuts) {
        const size_t at = find_text(text, separator);
        if (at == npos) break;
        pieces.emplace_back(std::string(text.substr(0, at)));
        text.remove_prefix(at + separator.size());
    }
    pieces.emplace_back(std::string(text));
    return pieces;
}

// There is no search from the right in linear time, so this splits the mirror image.
List split_from_right(std::string_view text, const std::string& separator, int64_t most_cuts) {
    const auto mirrored = [](std::string_view of) { return std::string(of.rbegin(), of.rend()); };
    List pieces = split_at(mirrored(text), mirrored(separator), most_cuts);
    for (Value& piece : pieces) piece = mirrored(piece.text());
    std::ranges::reverse(pieces);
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

std::string format_fields(const std::string& pattern, const List& values) {
    const List pieces = split_at(pattern, "{}", std::ssize(values));
    std::string result = pieces.front().text();
    for (size_t i = 1; i < pieces.size(); ++i) append(result, values[i - 1].str() + pieces[i].text());
    return result;
}

Value text_method(std::string_view name, const std::string& text, const Arguments& arguments) {
    const Value first = arguments.get(0, "sep");
    if (name == "strip" || name == "lstrip" || name == "rstrip") {
        return strip(text, first.is_absent() ? whitespace : first.text(), name != "rstrip", name != "lstrip");
    }
    if (name == "split" || name == "rsplit") {
        const int64_t most_cuts = arguments.get(1, "maxsplit", int64_t{-1}).integer();
        if (first.is_absent()) return split_words(text, most_cuts);
        return (name == "split" ? split_at : split_from_right)(text, first.text(), most_cuts);
    }
    if (name == "startswith" || name == "endswith") {
        return std::ranges::any_of(
            first.as<List>() != nullptr ? first.items() : List{first}, [&](const Value& part) {
                return name == "startswith" ? text.starts_with(part.text()) : text.ends_with(part.text());
            });
    }
    if (name == "replace") {
        const List pieces = split_at(text, first.text(), arguments.get(2, "count", int64_t{-1}).integer());
        return apply_filter("join", pieces, {{arguments.get(1, "new")}});
    }
    if (name == "find") {
        const size_t at = find_text(text, first.text());
        return at == npos ? Value(int64_t{-1}) : apply_filter("length", text.substr(0, at), {});
    }
    if (name == "count") return int64_t{std::ssize(split_at(text, first.text(), -1)) - 1};
    if (name == "join") return apply_filter("join", first, {{text}});
    if (name == "format") return format_fields(text, arguments.positional);
    if (name == "lower") return lower(text);
    if (name == "upper") return upper(text);
    if (name == "title" || name == "capitalize") return capitalise(text, name == "title");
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
    if (const auto* text = object.as<std::string>()) return text_method(name, *text, arguments);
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

bool is_function(std::string_view name) {
    return name == "range" || name == "namespace" || name == "dict" || name == "strftime_now" ||
           name == "raise_exception";
}

Value apply_function(std::string_view name, const Arguments& arguments) {
    if (name == "range") return range(arguments.positional);
    if (name == "dict") return arguments.named;
    if (name == "namespace") return Namespace{std::make_shared<Dict>(*Value(arguments.named).as<Dict>())};
    if (name == "strftime_now") return format_now(arguments.get(0, "format").text());
    if (name == "raise_exception") throw bad_input("{:.300}", arguments.get(0, "message").str());
    throw bad_input("the function '{:.40}' is not defined", name);
}

}  // namespace inspan::jinja
