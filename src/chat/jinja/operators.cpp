// Operators, slices and tests.
#include <algorithm>
#include <array>
#include <cmath>

#include "chat/jinja/builtins.h"

namespace inspan::jinja {
namespace {

bool contains(const Value& container, const Value& wanted) {
    if (const auto* text = container.as<std::string>())
        return find_text(*text, wanted.text()) != std::string::npos;
    const auto* list = container.as<List>();
    const auto has = [&](const List& items) { return std::ranges::find(items, wanted) != items.end(); };
    return list != nullptr ? has(*list) : has(container.items());
}

// By doubling, since millions of small steps would outlast the template's time.
MarkedText repeat(const MarkedText& text, int64_t times) {
    const size_t size = text.size() * std::clamp<int64_t>(times, 0, max_value_bytes + 1);
    MarkedText repeated = text.substr(0, size);
    while (repeated.size() < size) append(repeated, repeated.substr(0, size - repeated.size()));
    return repeated;
}

size_t offset_of_character(std::string_view text, int64_t index) {
    size_t at = 0;
    for (; index > 0 && at < text.size(); --index) at += character_size(text.substr(at));
    return at;
}

MarkedText as_html(const Value& text) {
    if (text.is_markup()) return text.marked();
    return text.marked().changed([](std::string_view run) {
        constexpr std::array entities{"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
        std::string html;
        for (const char c : run) {
            const size_t special = std::string_view("&<>'\"").find(c);
            special == std::string_view::npos ? html += c : html += entities[special];
        }
        return html;
    });
}

// In doubles, which are exact for any count or index, and cannot overflow.
Value arithmetic(std::string_view symbol, const Value& left, const Value& right) {
    const double a = left.number();
    const double b = right.number();
    if (b == 0 && (symbol[0] == '/' || symbol == "%")) throw bad_input("division by zero");
    const double result = symbol == "+"    ? a + b
                          : symbol == "/"  ? a / b
                          : symbol == "-"  ? a - b
                          : symbol == "*"  ? a * b
                          : symbol == "//" ? std::floor(a / b)
                                           : a - b * std::floor(a / b);
    if (!(std::abs(result) < 0x1p53)) throw bad_input("a number is too large");
    const bool is_whole = left.is_whole() && right.is_whole() && symbol != "/";
    return is_whole ? Value(static_cast<int64_t>(result)) : Value(result);
}

}  // namespace

Value apply_operator(std::string_view symbol, const Value& left, const Value& right) {
    if (symbol == "==") return left == right;
    if (symbol == "!=") return !(left == right);
    if (symbol == "<") return left < right;
    if (symbol == ">") return right < left;
    if (symbol == "<=") return !(right < left);
    if (symbol == ">=") return !(left < right);
    if (symbol == "in") return contains(right, left);
    if (symbol == "~") return left.str() + right.str();
    if (symbol == "+" && (left.is_markup() || right.is_markup()))
        return Value::markup(as_html(left) + as_html(right));
    if (symbol == "+" && left.as<std::string>() != nullptr) return left.marked() + right.marked();
    if (symbol == "+" && left.as<List>() != nullptr && right.as<List>() != nullptr) {
        List joined = left.items();
        joined.insert(joined.end(), right.as<List>()->begin(), right.as<List>()->end());
        return joined;
    }
    if (symbol == "*" && left.as<std::string>() != nullptr) return repeat(left.marked(), right.integer());
    return arithmetic(symbol, left, right);
}

Value apply_slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
    const auto* text = object.as<MarkedText>();
    const int64_t size = apply_filter("length", object, {}).integer();
    const int64_t stride = step.is_absent() ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
    if (stride == 0) throw bad_input("a slice has a step of zero");
    const int64_t lowest = stride > 0 ? 0 : -1;
    const auto place = [&](const Value& bound, bool at_top) {
        if (bound.is_absent()) return at_top ? size + lowest : lowest;
        return std::clamp(bound.integer() < 0 ? bound.integer() + size : bound.integer(), lowest,
                          size + lowest);
    };
    const int64_t first = place(start, stride < 0);
    const int64_t end = place(stop, stride > 0);
    if (text != nullptr && stride == 1) {
        const size_t begin = offset_of_character(text->bytes(), first);
        return text->substr(begin, offset_of_character(text->bytes(), std::max(first, end)) - begin);
    }
    const Value items = object.as<List>() != nullptr ? object : object.items();
    List chosen;
    for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride) chosen.push_back(items.at(i));
    return text != nullptr ? apply_filter("join", chosen, {}) : chosen;
}

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments) {
    Budget::check_time();
    const Value other = arguments.get(0, "other");
    const bool is_text = subject.as<std::string>() != nullptr;
    const bool is_mapping = subject.as<Dict>() != nullptr;
    const bool is_flag = subject.as<bool>() != nullptr;
    if (name == "defined") return subject.is_defined();
    if (name == "undefined") return !subject.is_defined();
    if (name == "none") return subject.as<None>() != nullptr;
    if (name == "string") return is_text;
    if (name == "mapping") return is_mapping;
    if (name == "iterable" || name == "sequence")
        return is_text || is_mapping || subject.as<List>() != nullptr || !subject.is_defined();
    if (name == "number") return subject.is_number();
    if (name == "integer") return subject.as<int64_t>() != nullptr;
    if (name == "float") return subject.as<double>() != nullptr;
    if (name == "boolean") return is_flag;
    if (name == "true" || name == "false") return is_flag && subject.truthy() == (name == "true");
    if (name == "odd" || name == "even") return (subject.integer() % 2 == 0) == (name == "even");
    if (name == "divisibleby") return !apply_operator("%", subject, other).truthy();
    if (name == "sameas") return subject.repr() == other.repr();
    constexpr std::pair<std::string_view, std::string_view> comparisons[] = {
        {"eq", "=="}, {"equalto", "=="}, {"ne", "!="}, {"lt", "<"},
        {"le", "<="}, {"gt", ">"},       {"ge", ">="}, {"in", "in"}};
    for (const auto& [word, symbol] : comparisons) {
        if (name == word || name == symbol) return apply_operator(symbol, subject, other).truthy();
    }
    throw bad_input("the test '{:.40}' is not supported", name);
}

}  // namespace inspan::jinja
