// Which types of value a schema allows, for syntaxes in which the text of a value does not tell its type.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>

#include "base/ordered_json.h"

namespace inspan {

// A set of these bits.
using ValueTypes = uint8_t;
namespace value_type {
constexpr ValueTypes string = 1, integer = 2, fraction = 4, yes = 8, no = 16, null = 32, array = 64,
                     object = 128, any = 255;
}

struct ValueWord {
    std::string_view json;
    std::string_view python;
    ValueTypes type;
};
inline constexpr std::array<ValueWord, 3> value_words{{
    {"true", "True", value_type::yes},
    {"false", "False", value_type::no},
    {"null", "None", value_type::null},
}};

ValueTypes type_of_value(const OrderedJson& value);

// For each named property of an object's schema. What cannot be understood allows any type.
using ParameterTypes = std::map<std::string, ValueTypes, std::less<>>;
ParameterTypes parameter_types(const OrderedJson& schema);

// A schema that demands these types and nothing else.
OrderedJson schema_of_types(const ParameterTypes& types);

}  // namespace inspan
