// A value in the body of a request, read with its type checked. Errors are ApiErrors that name it.
#pragma once

#include <ranges>

#include "base/ordered_json.h"
#include "server/api_error.h"

namespace inspan {

// A null counts as absent. The body must outlive its fields.
class Field {
public:
    // Throws unless the body is an object.
    explicit Field(const OrderedJson& body);
    Field(const OrderedJson& json, std::string name) : json_(&json), name_(std::move(name)) {}

    explicit operator bool() const { return !json_->is_null(); }
    const OrderedJson& json() const { return *json_; }
    // Such as messages[2].content.
    const std::string& name() const { return name_; }

    // The members of an absent object are absent.
    Field operator[](std::string_view key) const;
    // An absent list is an empty one.
    auto items(size_t most = SIZE_MAX) const {
        return std::views::iota(size_t{0}, count(most)) |
               std::views::transform([list = *this](size_t index) { return list.item(index); });
    }
    // Anything but a list is the one item.
    std::vector<Field> one_or_items(size_t most) const;

    // Each throws if the value has another type, or is absent and has no fallback.
    std::string text(std::optional<std::string_view> fallback = {}) const;
    std::string one_of(std::initializer_list<std::string_view> words,
                       std::optional<std::string_view> fallback = {}) const;
    int64_t whole(int64_t least, int64_t most, std::optional<int64_t> fallback = {}) const;
    float real(double least, double most, std::optional<float> fallback = {}) const;
    bool flag(bool fallback = false) const;
    // An object, or null.
    const OrderedJson& object() const;

    // "'NAME' must be WANTED, not VALUE"
    ApiError invalid(std::string_view wanted) const;
    // "inspan does not support WHAT"
    ApiError unsupported(std::string_view what) const;

private:
    size_t count(size_t most) const;
    Field item(size_t index) const;

    const OrderedJson* json_;
    std::string name_;
};

}  // namespace inspan
