// Compiles a JSON schema into grammar rules.
#pragma once

#include <memory>

#include "grammar/json_text.h"

namespace inspan {

// Throws bad_input for a schema that is malformed, too large or fits nothing, and under `strict` for a
// keyword that cannot be enforced. Errors begin with `origin`. `grammar` and `schema` must outlive this.
class SchemaCompiler {
public:
    struct Property {
        std::string name;
        const OrderedJson* schema;
        bool required;
    };

    SchemaCompiler(Gbnf& grammar, const OrderedJson& schema, std::string origin, bool strict,
                   JsonStyle style = {});
    ~SchemaCompiler();

    // `part` is the schema or lies inside it. Each gives an expression with no space around it.
    std::string value(const OrderedJson& part);
    // For syntaxes that write strings with no quotes or escapes: such a string followed by `end`. It is empty
    // if `part` allows no string. `padding` comes between a restricted string and `end`; a free one gives
    // Gbnf::text_through(end).
    std::string bare_string_through(const OrderedJson& part, std::string_view end,
                                    std::string_view padding = "");
    // As value(), without strings. It is empty if `part` allows nothing else.
    std::string other_than_string(const OrderedJson& part);

    // The named properties of the schema itself, in order, through any $ref and allOf.
    std::vector<Property> properties();

private:
    class State;
    std::unique_ptr<State> state_;
};

}  // namespace inspan
