#include "grammar/schema_cases.h"

#include "grammar/pattern.h"

namespace inspan {
namespace {

constexpr size_t max_schema_cases = 4096;
constexpr int max_reference_depth = 128;

}  // namespace

Counts SchemaCase::counts(Counts Schema::* which) const {
    Counts all;
    for (const Schema* part : parts)
        all = {std::max(all.least, (part->*which).least), std::min(all.most, (part->*which).most)};
    return all;
}

NumberRange SchemaCase::range() const {
    NumberRange all;
    for (const Schema* part : parts) {
        if (part->range.least) all.raise(*part->range.least);
        if (part->range.most) all.lower(*part->range.most);
    }
    return all;
}

std::optional<Schema::List> SchemaCase::listed_values(Gbnf& grammar) const {
    std::optional<Schema::List> values;
    for (const Schema* part : parts) {
        for (const Schema::List& listed : part->enums) {
            grammar.count_steps(listed.size() * (values ? values->size() : 1));
            const auto is_missing = [&](const OrderedJson* value) {
                return std::ranges::none_of(listed,
                                            [&](const OrderedJson* other) { return *other == *value; });
            };
            values ? void(std::erase_if(*values, is_missing)) : void(values = listed);
        }
    }
    return values;
}

SchemaCases CaseFinder::cases(const Schema::List& schemas) {
    SchemaCases all(1);
    for (const OrderedJson* schema : schemas) all = product(all, expand(*schema, 0), *schema);
    // A check looks into properties, which may refer to the schema that was being expanded.
    if (std::exchange(is_checking_, true)) return all;
    while (!unchecked_.empty()) {
        for (const Exclusion& exclusion : std::exchange(unchecked_, {})) check(exclusion);
    }
    is_checking_ = false;
    return all;
}

const SchemaCases& CaseFinder::expand(const OrderedJson& part, int depth) {
    if (const auto found = expanded_.find(&part); found != expanded_.end()) return found->second;
    if (depth > max_reference_depth) {
        throw reader_.error(part, fmt::format("it refers to itself before any value, or through more than {} "
                                              "references in a row",
                                              max_reference_depth));
    }
    const Schema& schema = reader_.read(part);
    SchemaCases all(schema.types == 0 ? 0 : 1);
    if (schema.types != 0 && schema.says_anything()) all[0] = {{&schema}, schema.types};
    for (const OrderedJson* demand : schema.all_of) all = product(all, expand(*demand, depth + 1), part);
    for (const Schema::List* options : {&schema.any_of, &schema.one_of}) {
        if (options->empty()) continue;
        Exclusion exclusion{&schema};
        for (const OrderedJson* option : *options)
            exclusion.options.push_back(product(all, expand(*option, depth + 1), part));
        all.clear();
        for (const SchemaCases& option : exclusion.options)
            all.insert(all.end(), option.begin(), option.end());
        if (options == &schema.one_of && reader_.is_strict()) unchecked_.push_back(std::move(exclusion));
    }
    return expanded_[&part] = std::move(all);
}

SchemaCases CaseFinder::product(const SchemaCases& left, const SchemaCases& right, const OrderedJson& part) {
    if (left.size() * right.size() > max_schema_cases)
        throw reader_.error(part, fmt::format("its choices make more than {} cases", max_schema_cases));
    SchemaCases all;
    for (const SchemaCase& first : left) {
        for (const SchemaCase& second : right) {
            grammar_.count_steps((1 + first.parts.size()) * (1 + second.parts.size()));
            if ((first.types & second.types) == 0) continue;
            all.push_back({first.parts, first.types & second.types});
            std::ranges::copy_if(second.parts, std::back_inserter(all.back().parts), [&](const Schema* each) {
                return std::ranges::count(first.parts, each) == 0;
            });
        }
    }
    return all;
}

bool CaseFinder::matches(const Schema& owner, std::string_view pattern, std::string_view name) {
    grammar_.count_steps(pattern.size());
    try {
        Languages languages(grammar_.effort_left());
        return languages.contains(read_pattern(languages, pattern), name);
    } catch (const Inexpressible& reason) {
        reader_.cannot_enforce(*owner.source, "patternProperties", reason.what());
        return false;
    }
}

Schema::List CaseFinder::member(const SchemaCase& object, std::string_view name) {
    grammar_.count_steps(object.parts.size());
    Schema::List schemas;
    for (const Schema* part : object.parts) {
        const size_t before = schemas.size();
        if (const auto found = part->by_name.find(name); found != part->by_name.end())
            schemas.push_back(found->second);
        for (const auto& [pattern, schema] : part->pattern_properties) {
            if (matches(*part, pattern, name)) schemas.push_back(schema);
        }
        if (schemas.size() == before && part->other_properties != nullptr)
            schemas.push_back(part->other_properties);
    }
    return schemas;
}

// A grammar can only say "any of", which is the same where no value fits two options.
void CaseFinder::check(const Exclusion& exclusion) {
    for (size_t i = 0; i < exclusion.options.size(); ++i) {
        for (size_t j = 0; j < i; ++j) {
            if (are_apart(exclusion.options[i], exclusion.options[j], 0)) continue;
            reader_.cannot_enforce(
                *exclusion.owner->source, "oneOf",
                fmt::format("options {} and {} may both fit a value, which anyOf allows", j, i));
        }
    }
}

bool CaseFinder::are_apart(const SchemaCases& left, const SchemaCases& right, int depth) {
    grammar_.count_steps(1 + left.size() * right.size());
    return std::ranges::all_of(left, [&](const SchemaCase& first) {
        return std::ranges::all_of(right,
                                   [&](const SchemaCase& second) { return are_apart(first, second, depth); });
    });
}

// By their types, their listed values, or a member that one of them requires.
bool CaseFinder::are_apart(const SchemaCase& left, const SchemaCase& right, int depth) {
    SchemaCase both{left.parts, left.types & right.types};
    both.parts.insert(both.parts.end(), right.parts.begin(), right.parts.end());
    if (const std::optional<Schema::List> values = both.listed_values(grammar_)) {
        return std::ranges::none_of(
            *values, [&](const OrderedJson* value) { return (json_type_of(*value) & both.types) != 0; });
    }
    if (both.types != json_types::object || depth == 2) return both.types == 0;
    return std::ranges::any_of(both.parts, [&](const Schema* part) {
        return std::ranges::any_of(part->required, [&](std::string_view name) {
            return are_apart(cases(member(left, name)), cases(member(right, name)), depth + 1);
        });
    });
}

}  // namespace inspan
