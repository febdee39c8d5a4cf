// Finds the end of a value that a model writes, and turns it into JSON as it comes.
#pragma once

#include <string>
#include <string_view>

#include "grammar/json_schema.h"

namespace inspan {

// As it would stand between the quotes of a JSON string.
std::string json_escaped(std::string_view text);

// Also reads Python's True, False and None, which some templates print. It does not check the value.
class JsonReader {
public:
    explicit JsonReader(JsonStyle style = {}) : style_(std::move(style)) {}

    // Moves what it can from `text` to `json`, and returns whether the value is whole. A number or word that
    // stands alone ends before white space or a tag.
    bool read(std::string_view& text, std::string& json);

private:
    enum class Place { outside, string, escape, bare_key, done };

    // Each returns false if it needs more text.
    bool read_outside(std::string_view& text, std::string& json);
    bool read_string(std::string_view& text, std::string& json);
    bool read_bare_key(std::string_view& text, std::string& json);

    JsonStyle style_;
    Place place_ = Place::outside;
    std::string brackets_;  // that are open
    std::string key_;
    bool expects_key_ = false;
};

}  // namespace inspan
