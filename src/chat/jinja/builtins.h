// The operators, filters, tests, methods and functions that chat templates use.
#pragma once

#include <string_view>

#include "chat/jinja/value.h"

namespace inspan::jinja {

struct Arguments {
    List positional;
    Dict named;

    // By position, else by name, else the fallback.
    Value get(size_t position, const char* name, Value fallback = {}) const {
        if (position < positional.size()) return positional[position];
        for (const auto& [key, value] : named) {
            if (key.text() == name) return value;
        }
        return fallback;
    }
};

// Each throws for a name that it does not know. `and` and `or` are the interpreter's.
Value apply_operator(std::string_view symbol, const Value& left, const Value& right);
Value apply_slice(const Value& object, const Value& start, const Value& stop, const Value& step);
bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);
Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
Value apply_method(std::string_view name, const Value& object, const Arguments& arguments);
Value apply_function(std::string_view name, const Arguments& arguments);
// For the methods that change their object, such as `append`. It is replaced, so its copies stay as they are.
Value apply_mutation(std::string_view name, Value& object, const Arguments& arguments);

bool is_mutation(std::string_view name);
bool is_function(std::string_view name);

}  // namespace inspan::jinja
