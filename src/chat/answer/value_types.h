// Which types of value a tool's parameters have, for syntaxes in which the text of a value does not tell.
#pragma once

#include <array>
#include <map>
#include <string>

#include "grammar/schema.h"

namespace inspan {

// A further bit of JsonTypes: no enum or const chooses between true and false.
constexpr JsonTypes either_boolean = json_types::all + 1;
constexpr JsonTypes any_parameter_type = json_types::all | either_boolean;

// Some templates print these as Python does, and their models follow.
struct ValueWord {
    std::string_view json;
    std::string_view python;
    JsonTypes type;
};
inline constexpr std::array<ValueWord, 3> value_words{{
    {"true", "True", either_boolean},
    {"false", "False", either_boolean},
    {"null", "None", json_types::null},
}};

// For each named property of an object's schema. A faulty part allows any type.
using ParameterTypes = std::map<std::string, JsonTypes, std::less<>>;
ParameterTypes parameter_types(const OrderedJson& schema);

// A schema that demands these types and nothing else.
OrderedJson schema_of_types(const ParameterTypes& types);

}  // namespace inspan
