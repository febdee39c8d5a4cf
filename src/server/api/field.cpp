#include "server/api/field.h"

#include <fmt/ranges.h>

namespace inspan {

Field::Field(const OrderedJson& body) : json_(&body) {
    if (!body.is_object()) throw ApiError(400, "the body must be a JSON object");
}

Field Field::operator[](std::string_view key) const {
    static const OrderedJson absent;
    const auto found = object().find(key);
    return {found == json_->end() ? absent : *found,
            name_.empty() ? std::string(key) : fmt::format("{}.{}", name_, key)};
}

size_t Field::count(size_t most) const {
    if (*this && !json_->is_array()) throw invalid("a list");
    if (json_->size() > most) {
        throw ApiError(400, fmt::format("'{}' may have at most {} items, not {}", name_, most, json_->size()),
                       "invalid_value", name_);
    }
    return json_->size();
}

Field Field::item(size_t index) const {
    return {(*json_)[index], fmt::format("{}[{}]", name_, index)};
}

std::vector<Field> Field::one_or_items(size_t most) const {
    if (*this && !json_->is_array()) return {*this};
    std::vector<Field> fields;
    std::ranges::copy(items(most), std::back_inserter(fields));
    return fields;
}

std::string Field::text(std::optional<std::string_view> fallback) const {
    if (!*this && fallback) return std::string(*fallback);
    if (!json_->is_string()) throw invalid("text");
    return json_->get<std::string>();
}

std::string Field::one_of(std::initializer_list<std::string_view> words,
                          std::optional<std::string_view> fallback) const {
    if (!*this && fallback) return std::string(*fallback);
    if (json_->is_string() && std::ranges::count(words, text()) > 0) return text();
    throw invalid(fmt::format("{}{}", words.size() > 1 ? "one of " : "", fmt::join(words, ", ")));
}

// JavaScript and Python clients may write a whole number as 5.0.
int64_t Field::whole(int64_t least, int64_t most, std::optional<int64_t> fallback) const {
    if (!*this && fallback) return *fallback;
    const double number = json_->is_number() ? json_->get<double>() : NAN;
    // Beyond 2^53 a double is not exact, and the largest would not fit the result.
    if (number == std::floor(number) && number >= static_cast<double>(least) &&
        number <= static_cast<double>(most) && std::abs(number) <= 0x1p53)
        return static_cast<int64_t>(number);
    throw invalid(fmt::format("a whole number from {} to {}", least, most));
}

float Field::real(double least, double most, std::optional<float> fallback) const {
    if (!*this && fallback) return *fallback;
    const double number = json_->is_number() ? json_->get<double>() : NAN;
    if (number >= least && number <= most) return static_cast<float>(number);
    throw invalid(fmt::format("a number from {} to {}", least, most));
}

bool Field::flag(bool fallback) const {
    if (*this && !json_->is_boolean()) throw invalid("true or false");
    return *this ? json_->get<bool>() : fallback;
}

const OrderedJson& Field::object() const {
    if (*this && !json_->is_object()) throw invalid("an object");
    return *json_;
}

ApiError Field::invalid(std::string_view wanted) const {
    return {400, fmt::format("'{}' must be {}, not {:.60}", name_, wanted, dump_ordered_json(*json_)),
            "invalid_value", name_};
}

ApiError Field::unsupported(std::string_view what) const {
    return {400, fmt::format("inspan does not support {}", what), "unsupported_parameter", name_};
}

}  // namespace inspan
