// Multiplies out $ref, allOf, anyOf and oneOf, so that what is left are cases with no choice in them.
#pragma once

#include "grammar/gbnf.h"
#include "grammar/schema.h"

namespace inspan {

// Schemas whose own keywords all hold.
struct SchemaCase {
    std::vector<const Schema*> parts;
    JsonTypes types = json_types::all;
    auto operator<=>(const SchemaCase&) const = default;

    Counts counts(Counts Schema::* which) const;
    NumberRange range() const;
    // The values that are in all its enums, if it has any. Other keywords may rule some out.
    std::optional<Schema::List> listed_values(Gbnf& grammar) const;
};
using SchemaCases = std::vector<SchemaCase>;

class CaseFinder {
public:
    CaseFinder(SchemaReader& reader, Gbnf& grammar) : reader_(reader), grammar_(grammar) {}

    // A value fits all these schemas if it fits one of the cases.
    SchemaCases cases(const Schema::List& schemas);
    // The schemas that a member of that name must fit.
    Schema::List member(const SchemaCase& object, std::string_view name);

private:
    struct Exclusion {
        const Schema* owner;
        std::vector<SchemaCases> options;
    };

    const SchemaCases& expand(const OrderedJson& part, int depth);
    SchemaCases product(const SchemaCases& left, const SchemaCases& right, const OrderedJson& part);
    bool matches(const Schema& owner, std::string_view pattern, std::string_view name);
    void check(const Exclusion& exclusion);
    bool are_apart(const SchemaCases& left, const SchemaCases& right, int depth);
    bool are_apart(const SchemaCase& left, const SchemaCase& right, int depth);

    SchemaReader& reader_;
    Gbnf& grammar_;
    std::map<const OrderedJson*, SchemaCases> expanded_;
    std::vector<Exclusion> unchecked_;
    bool is_checking_ = false;
};

}  // namespace inspan
