// The values of a template, which behave and print as Python's do.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "base/error.h"
#include "base/units.h"
#include "text/marked_text.h"

namespace inspan::jinja {

// A template is part of a model file, and so untrusted: every value is bounded in size and depth.
constexpr Bytes max_value_bytes = 32 * mebibyte;
constexpr int max_value_depth = 64;

// Bounds the processor time and the memory of all that is done with values on this thread, while it exists.
// It must outlive the values that are made meanwhile.
class Budget {
public:
    static constexpr Bytes most_bytes = 256 * mebibyte;

    explicit Budget(double seconds);
    ~Budget();
    Budget(const Budget&) = delete;
    Budget& operator=(const Budget&) = delete;

    // Both throw beyond their limit, and do nothing where there is no budget.
    static void check_time();
    static void hold(Bytes bytes);

    // `content` counts as `bytes` for as long as it lives.
    template <class Content>
    static std::shared_ptr<const Content> share(Content content, Bytes bytes);

private:
    double seconds_;
    double started_;     // on the thread's own clock
    double next_check_;  // on the wall's, which is cheaper to read
    uint32_t checks_ = 0;
    Bytes held_ = 0;
};

struct Node;
class Value;
using List = std::vector<Value>;
using Dict = std::vector<std::pair<Value, Value>>;

struct Undefined {};
struct None {};
// The one mutable value. No container may hold one, so there are no cycles.
struct Namespace {
    std::shared_ptr<Dict> fields;
};
struct Macro {
    const Node* definition;
};

class Value {
public:
    Value() = default;
    Value(None) : data_(None{}) {}
    Value(bool flag) : data_(flag) {}
    Value(int64_t number) : data_(number) {}
    Value(double number) : data_(number) {}
    Value(const char* text) : Value(std::string(text)) {}
    Value(std::string text) : Value(MarkedText(std::move(text))) {}
    Value(MarkedText text);
    Value(List items);
    Value(Dict entries);
    Value(Namespace space) : data_(std::move(space)) {}
    Value(Macro macro) : data_(macro) {}

    // Null if the value is of another type.
    template <class Type>
    const Type* as() const {
        if constexpr (std::is_same_v<Type, std::string>) {
            return as<MarkedText>() == nullptr ? nullptr : &as<MarkedText>()->bytes();
        } else if constexpr (std::is_same_v<Type, MarkedText> || std::is_same_v<Type, List> ||
                             std::is_same_v<Type, Dict>) {
            const auto* shared = std::get_if<std::shared_ptr<const Type>>(&data_);
            return shared == nullptr ? nullptr : shared->get();
        } else {
            return std::get_if<Type>(&data_);
        }
    }
    // Jinja's Markup, which the filter `safe` makes. Text that is added to it has its HTML escaped.
    static Value markup(MarkedText text) {
        Value value(std::move(text));
        value.is_markup_ = true;
        return value;
    }
    bool is_markup() const { return is_markup_; }
    bool is_defined() const { return as<Undefined>() == nullptr; }
    bool is_absent() const { return !is_defined() || as<None>() != nullptr; }
    bool is_whole() const { return as<int64_t>() != nullptr || as<bool>() != nullptr; }
    bool is_number() const { return is_whole() || as<double>() != nullptr; }

    // These throw for a value of the wrong type.
    const MarkedText& marked() const;
    const std::string& text() const { return marked().bytes(); }
    int64_t integer() const;
    double number() const;
    // A list's items, a dictionary's keys, or the characters of text.
    List items() const;

    bool truthy() const;
    // An item, an entry or a field; undefined if there is none.
    Value at(const Value& key) const;
    // As Python's str and repr. Literal bytes stay so through these, and through all that is done to text.
    MarkedText str() const;
    MarkedText marked_repr() const;
    std::string repr() const { return marked_repr().bytes(); }

    friend bool operator==(const Value& a, const Value& b);
    friend bool operator<(const Value& a, const Value& b);

private:
    void count_in(const Value& part);

    std::variant<Undefined, None, bool, int64_t, double, std::shared_ptr<const MarkedText>,
                 std::shared_ptr<const List>, std::shared_ptr<const Dict>, Namespace, Macro>
        data_;
    Bytes bytes_ = 16;
    int depth_ = 0;
    bool is_markup_ = false;
};

void set_entry(Dict& entries, const Value& key, Value value);

// Throws if the result would pass the limit.
void append(MarkedText& text, const MarkedText& more);

// Where `part` first is in `text`, or npos. It takes linear time, which std::string::find does not.
size_t find_text(std::string_view text, std::string_view part);

// The length in bytes of the UTF-8 character that starts `text`.
size_t character_size(std::string_view text);

}  // namespace inspan::jinja
