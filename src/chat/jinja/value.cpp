#include "chat/jinja/value.h"

#include <algorithm>
#include <cstring>
#include <ctime>

#include "chat/jinja/builtins.h"

namespace inspan::jinja {
namespace {

thread_local Budget* budget = nullptr;

void check_size(size_t bytes) {
    if (bytes > max_value_bytes)
        throw bad_input("a value grew beyond the limit of {}", format_bytes(max_value_bytes));
}

double seconds_on(clockid_t clock) {
    timespec now{};
    clock_gettime(clock, &now);
    return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

std::string escaped(std::string_view text, char quote) {
    std::string result;
    for (const char c : text) {
        if (const size_t special = std::string_view("\n\r\t\\").find(c); special != std::string_view::npos) {
            result += {'\\', "nrt\\"[special]};
        } else if (static_cast<unsigned char>(c) < ' ' || c == 0x7F) {
            result += fmt::format("\\x{:02x}", int{c});
        } else {
            result += c == quote ? std::string{'\\', c} : std::string{c};
        }
    }
    return result;
}

MarkedText quoted(const MarkedText& text) {
    const auto has = [&](char c) { return text.bytes().find(c) != std::string::npos; };
    const std::string quote = has('\'') && !has('"') ? "\"" : "'";
    return quote + text.changed([&](std::string_view run) { return escaped(run, quote[0]); }) + quote;
}

Value entry_of(const Dict& entries, const Value& key) {
    const std::string* const name = key.as<std::string>();
    Budget::check_time();
    for (const auto& [known, value] : entries) {
        const std::string* const known_name = known.as<std::string>();
        if (name != nullptr ? known_name != nullptr && *known_name == *name : known == key) return value;
    }
    return {};
}

}  // namespace

Budget::Budget(double seconds)
    : seconds_(seconds),
      started_(seconds_on(CLOCK_THREAD_CPUTIME_ID)),
      next_check_(seconds_on(CLOCK_MONOTONIC_COARSE) + seconds) {
    budget = this;
}

Budget::~Budget() {
    budget = nullptr;
}

void Budget::check_time() {
    constexpr uint32_t checks_per_reading = 16;
    if (budget == nullptr || ++budget->checks_ % checks_per_reading != 0) return;
    if (seconds_on(CLOCK_MONOTONIC_COARSE) < budget->next_check_) return;
    const double left = budget->started_ + budget->seconds_ - seconds_on(CLOCK_THREAD_CPUTIME_ID);
    if (left <= 0) throw bad_input("it ran for longer than the limit of {} s", budget->seconds_);
    budget->next_check_ = seconds_on(CLOCK_MONOTONIC_COARSE) + left;
}

void Budget::hold(Bytes bytes) {
    check_time();
    if (budget == nullptr) return;
    budget->held_ += bytes;
    if (budget->held_ > most_bytes)
        throw bad_input("its values together grew beyond the limit of {}", format_bytes(most_bytes));
}

template <class Content>
std::shared_ptr<const Content> Budget::share(Content content, Bytes bytes) {
    // With the object itself, and the count of its owners.
    bytes += 64;
    hold(bytes);
    return {new Content(std::move(content)), [owner = budget, bytes](const Content* shared) {
                if (owner != nullptr) owner->held_ -= bytes;
                delete shared;
            }};
}

Value::Value(MarkedText text) : bytes_(16 + std::ssize(text)) {
    check_size(text.size());
    const Bytes marks = std::ssize(text.literals()) * Bytes{sizeof(MarkedText::Range)};
    data_ = Budget::share(std::move(text), bytes_ + marks);
}

Value::Value(List items) {
    for (const Value& item : items) count_in(item);
    const Bytes own = std::ssize(items) * Bytes{sizeof(Value)};
    data_ = Budget::share(std::move(items), own);
}

Value::Value(Dict entries) {
    for (const auto& [key, value] : entries) {
        count_in(key);
        count_in(value);
    }
    const Bytes own = std::ssize(entries) * Bytes{2 * sizeof(Value)};
    data_ = Budget::share(std::move(entries), own);
}

void Value::count_in(const Value& part) {
    if (part.as<Namespace>() != nullptr) throw bad_input("a namespace cannot be put inside another value");
    check_size(bytes_ += part.bytes_);
    depth_ = std::max(depth_, part.depth_ + 1);
    if (depth_ > max_value_depth)
        throw bad_input("a value nests deeper than the limit of {}", max_value_depth);
}

const MarkedText& Value::marked() const {
    if (const auto* text = as<MarkedText>()) return *text;
    throw bad_input("expected text, found {:.60}", repr());
}

int64_t Value::integer() const {
    if (const auto* flag = as<bool>()) return *flag ? 1 : 0;
    if (const auto* number = as<int64_t>()) return *number;
    throw bad_input("expected a whole number, found {:.60}", repr());
}

double Value::number() const {
    if (!is_number()) throw bad_input("expected a number, found {:.60}", repr());
    return is_whole() ? static_cast<double>(integer()) : *as<double>();
}

List Value::items() const {
    if (const auto* list = as<List>()) return *list;
    List result;
    if (const auto* entries = as<Dict>()) {
        for (const auto& entry : *entries) result.push_back(entry.first);
    } else if (const auto* text = as<MarkedText>()) {
        check_size(text->size() * 16);
        for (size_t at = 0; at < text->size(); at += result.back().text().size())
            result.emplace_back(text->substr(at, character_size(std::string_view(text->bytes()).substr(at))));
    } else if (is_defined()) {
        throw bad_input("cannot loop over {:.60}", repr());
    }
    return result;
}

bool Value::truthy() const {
    if (const auto* text = as<std::string>()) return !text->empty();
    if (const auto* list = as<List>()) return !list->empty();
    if (const auto* entries = as<Dict>()) return !entries->empty();
    return is_number() ? number() != 0 : !is_absent();
}

Value Value::at(const Value& key) const {
    if (!is_defined()) throw bad_input("cannot look up {:.60} in something undefined", key.repr());
    if (const auto* entries = as<Dict>()) return entry_of(*entries, key);
    if (const auto* space = as<Namespace>()) return entry_of(*space->fields, key);
    if (!key.is_whole()) return {};
    if (as<std::string>() != nullptr) {
        const Value stop = key.integer() == -1 ? Value() : apply_operator("+", key, int64_t{1});
        const Value character = apply_slice(*this, key, stop, {});
        return character.truthy() ? character : Value();
    }
    const auto* list = as<List>();
    if (list == nullptr) return {};
    const int64_t index = key.integer() < 0 ? key.integer() + std::ssize(*list) : key.integer();
    return index >= 0 && index < std::ssize(*list) ? (*list)[index] : Value();
}

MarkedText Value::str() const {
    if (const auto* text = as<MarkedText>()) return *text;
    return is_defined() ? marked_repr() : "";
}

MarkedText Value::marked_repr() const {
    if (const auto* text = as<MarkedText>()) return quoted(*text);
    if (const auto* flag = as<bool>()) return *flag ? "True" : "False";
    if (const auto* whole = as<int64_t>()) return std::to_string(*whole);
    if (const auto* real = as<double>()) {
        const std::string digits = fmt::format("{}", *real);
        return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
    }
    MarkedText parts;
    if (const auto* list = as<List>()) {
        for (const Value& item : *list) parts += (parts.empty() ? "" : ", ") + item.marked_repr();
        return "[" + parts + "]";
    }
    if (const auto* entries = as<Dict>()) {
        for (const auto& [key, value] : *entries)
            parts += (parts.empty() ? "" : ", ") + key.marked_repr() + ": " + value.marked_repr();
        return "{" + parts + "}";
    }
    return as<None>() != nullptr ? "None" : is_defined() ? "<object>" : "Undefined";
}

bool operator==(const Value& a, const Value& b) {
    Budget::check_time();
    if (a.is_whole() && b.is_whole()) return a.integer() == b.integer();
    if (a.is_number() && b.is_number()) return a.number() == b.number();
    if (a.data_.index() != b.data_.index()) return false;
    if (a.as<std::string>() != nullptr) return a.text() == b.text();
    if (const auto* list = a.as<List>()) return *list == *b.as<List>();
    if (const auto* entries = a.as<Dict>()) {
        return entries->size() == b.as<Dict>()->size() &&
               std::ranges::all_of(*entries,
                                   [&](const auto& entry) { return b.at(entry.first) == entry.second; });
    }
    return a.is_absent();
}

bool operator<(const Value& a, const Value& b) {
    Budget::check_time();
    return a.as<std::string>() != nullptr ? a.text() < b.text() : a.number() < b.number();
}

void set_entry(Dict& entries, const Value& key, Value value) {
    const auto found = std::ranges::find_if(entries, [&](const auto& entry) { return entry.first == key; });
    (found == entries.end() ? entries.emplace_back(key, Value()) : *found).second = std::move(value);
}

void append(MarkedText& text, const MarkedText& more) {
    check_size(text.size() + more.size());
    text += more;
}

size_t find_text(std::string_view text, std::string_view part) {
    if (part.empty()) return 0;
    const char* const start = std::to_address(text.begin());
    const void* found = memmem(start, text.size(), std::to_address(part.begin()), part.size());
    return found == nullptr ? std::string_view::npos : static_cast<const char*>(found) - start;
}

size_t character_size(std::string_view text) {
    size_t size = 1;
    while (size < text.size() && (text[size] & 0xC0) == 0x80) ++size;
    return size;
}

}  // namespace inspan::jinja
