// Parses a template into a tree.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "chat/jinja/value.h"

namespace inspan::jinja {

constexpr int max_syntax_depth = 200;

struct Node {
    // Each comment gives the children.
    enum class Kind {
        constant,
        variable,
        list,         // items
        dict,         // key, value, key, value...
        item,         // object, key
        slice,        // object, start, stop, step
        call,         // arguments
        method,       // object, arguments
        filter,       // subject, arguments
        test,         // subject, arguments
        keyword,      // the value of a named argument, or a parameter's default
        spread,       // a list or a dictionary of arguments; `name` is * or **
        binary,       // left, right; `name` is the operator
        negation,     // operand of `not`
        conditional,  // condition, then, else; an expression or a statement
        sequence,     // statements; as an expression, what they print
        output,       // expression
        loop,        // targets, iterable, condition, body, else; `constant` lists the fields of `loop` in use
        assignment,  // target, value
        macro,       // body, parameters
        jump,        // `name` is break or continue
    };

    Kind kind;
    std::string name;
    std::vector<Node> children;
    Value constant;
    int line = 0;
    int depth = 0;
};

Node parse(std::string_view source);

}  // namespace inspan::jinja
