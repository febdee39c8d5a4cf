// Rules for the strings, numbers and listed values of a schema.
#pragma once

#include "grammar/json_text.h"
#include "grammar/schema_cases.h"

namespace inspan {

// Each function that gives an expression gives an empty one if nothing fits.
class ScalarRules {
public:
    ScalarRules(SchemaReader& reader, Gbnf& grammar, JsonText& text)
        : reader_(reader), grammar_(grammar), text_(text) {}

    std::string number(const SchemaCase& schema, bool only_integers);
    // In quotes, or bare and followed by `end`.
    std::string string(const SchemaCase& schema, std::optional<StringEnd> end = {});
    // Its listed values of these types that fit its other keywords, if it lists any.
    std::optional<Schema::List> values(const SchemaCase& schema, JsonTypes types);
    // The strings that fit.
    Language strings(Languages& languages, const SchemaCase& schema);

private:
    struct Pattern {
        const Schema* owner;
        std::string_view keyword;
        std::string text;
    };

    std::vector<Pattern> patterns(const SchemaCase& schema);
    Counts affordable(Counts length, std::span<const Pattern> patterns, std::optional<StringEnd> end) const;
    // Leaves out what cannot be enforced.
    Language matching(Languages& languages, std::span<const Pattern> patterns, Counts length);
    std::string spell(std::span<const Pattern> patterns, Counts length, std::optional<StringEnd> end);

    SchemaReader& reader_;
    Gbnf& grammar_;
    JsonText& text_;
};

}  // namespace inspan
