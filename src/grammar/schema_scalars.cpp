#include "grammar/schema_scalars.h"

#include <cmath>

#include "grammar/pattern.h"
#include "grammar/string_formats.h"

namespace inspan {
namespace {

// Pydantic allows a URL 2083 characters. A lower limit keeps answers valid, and the automaton small.
constexpr int64_t longest_counted_format = 512;
// Without `strict`, a long maxLength is not worth a large automaton.
constexpr int64_t max_lenient_states = 2000;

std::string bound_key(const std::optional<NumberBound>& bound) {
    return bound ? fmt::format("{:a}{}", bound->value, bound->is_exclusive ? '!' : '=') : "-";
}

bool is_whole_number(long double value) {
    return value == std::floor(value);
}

}  // namespace

std::string ScalarRules::number(const SchemaCase& schema, bool only_integers) {
    const NumberRange range = schema.range();
    std::vector<const Schema*> dividers;
    std::string key =
        fmt::format("number {} {} {}", bound_key(range.least), bound_key(range.most), reader_.is_strict());
    for (const Schema* part : schema.parts) {
        const double step = part->multiple_of;
        if (step == 0 || (only_integers && step <= 1 && is_whole_number(1 / step))) continue;
        if (!is_whole_number(step) || step > max_dfa_states) {
            reader_.cannot_enforce(*part->source, "multipleOf", "it is not a small whole number");
            continue;
        }
        only_integers = true;
        dividers.push_back(part);
        key += fmt::format(" {}", step);
    }
    if (!range.least && !range.most && dividers.empty())
        return only_integers ? text_.integer() : text_.number();
    return grammar_.once(key + (only_integers ? " whole" : ""), [&] {
        // Doubles have few digits, so this is always small.
        int64_t effort = unbounded;
        Languages languages(effort);
        Dfa numbers = languages.automaton(decimals_in(languages, range, only_integers));
        for (const Schema* part : dividers) {
            try {
                numbers = only_multiples(numbers, static_cast<int64_t>(part->multiple_of));
            } catch (const Inexpressible& reason) {
                reader_.cannot_enforce(*part->source, "multipleOf", reason.what());
            }
            grammar_.count_steps(numbers.size());
        }
        try {
            return grammar_.texts_of(numbers);
        } catch (const Inexpressible& reason) {
            throw reader_.error(*schema.parts[0]->source, reason.what());
        }
    });
}

// Zod names many formats that JSON Schema lacks, and always gives their pattern too.
std::vector<ScalarRules::Pattern> ScalarRules::patterns(const SchemaCase& schema) {
    std::vector<Pattern> all;
    for (const Schema* part : schema.parts) {
        if (part->pattern) all.push_back({part, "pattern", std::string(*part->pattern)});
        if (!part->format) continue;
        const std::optional<std::string> known = pattern_of_format(*part->format);
        if (known && !known->empty()) all.push_back({part, "format", *known});
        if (!known && !part->pattern)
            reader_.cannot_enforce(*part->source, "format",
                                   fmt::format("'{:.64}' is unknown", *part->format));
    }
    for (const Pattern& pattern : all) grammar_.count_steps(pattern.text.size() / 16);
    return all;
}

Language ScalarRules::matching(Languages& languages, std::span<const Pattern> patterns, Counts length) {
    const bool is_counted = length.least > 0 || length.most != unbounded;
    std::vector<Language> demands{is_counted ? languages.of_length(length.least, length.most)
                                             : Language::any_text};
    for (const Pattern& pattern : patterns) {
        try {
            demands.push_back(read_pattern(languages, pattern.text));
        } catch (const Inexpressible& reason) {
            reader_.cannot_enforce(*pattern.owner->source, pattern.keyword, reason.what());
        }
    }
    return languages.all_of(demands);
}

std::string ScalarRules::spell(std::span<const Pattern> patterns, Counts length,
                               std::optional<StringEnd> end) {
    if (patterns.empty() && !end) return text_.string(length.least, length.most);
    Languages languages(grammar_.effort_left());
    const Language content = matching(languages, patterns, length);
    if (end) return text_.bare_string_through(languages, content, *end);
    return content == Language::any_text ? text_.string() : text_.string(languages, content);
}

// An automaton that counts has states for each length, and for each start of a closing mark.
Counts ScalarRules::affordable(Counts length, std::span<const Pattern> patterns,
                               std::optional<StringEnd> end) const {
    if (length.most == unbounded) return length;
    if (std::ranges::count(patterns, "format", &Pattern::keyword) > 0)
        return {length.least, std::min(length.most, std::max(length.least, longest_counted_format))};
    const bool needs_automaton = !patterns.empty() || end || !text_.escapes();
    const int64_t states_each = end ? std::ssize(end->mark) : std::ssize(text_.quote());
    if (needs_automaton && !reader_.is_strict() && length.most * states_each > max_lenient_states)
        length.most = unbounded;
    return length;
}

std::string ScalarRules::string(const SchemaCase& schema, std::optional<StringEnd> end) {
    std::vector<Pattern> all = patterns(schema);
    Counts length = affordable(schema.counts(&Schema::length), all, end);
    std::string key =
        fmt::format("string {}{} {} {} {:?}", text_.style_key(), reader_.is_strict(), length.least,
                    length.most, end ? fmt::format("{:?} {}", end->padding, end->mark) : "");
    for (const Pattern& pattern : all) key += fmt::format(" {:?}", pattern.text);
    return grammar_.once(key, [&] {
        // Where the automaton is too large, keywords go one by one.
        for (;;) {
            try {
                return spell(all, length, end);
            } catch (const Inexpressible& reason) {
                if (length.most != unbounded || length.least > 0) {
                    reader_.cannot_enforce(
                        *schema.parts[0]->source, length.most != unbounded ? "maxLength" : "minLength",
                        all.empty() ? "it is too large for this model's way of writing strings"
                                    : "it is too large to go with a pattern or a format");
                    length.most != unbounded ? length.most = unbounded : length.least = 0;
                } else {
                    reader_.cannot_enforce(*all.back().owner->source, all.back().keyword, reason.what());
                    all.pop_back();
                }
            }
        }
    });
}

Language ScalarRules::strings(Languages& languages, const SchemaCase& schema) {
    if ((schema.types & json_types::string) == 0) return Language::nothing;
    const std::optional<Schema::List> listed = values(schema, json_types::string);
    if (!listed) return matching(languages, patterns(schema), schema.counts(&Schema::length));
    std::vector<Language> texts;
    for (const OrderedJson* value : *listed)
        texts.push_back(languages.text(value->get_ref<const std::string&>()));
    return languages.any_of(texts);
}

std::optional<Schema::List> ScalarRules::values(const SchemaCase& schema, JsonTypes types) {
    std::optional<Schema::List> listed = schema.listed_values(grammar_);
    if (!listed) return listed;
    grammar_.count_steps(listed->size() * schema.parts.size());
    Languages languages(grammar_.effort_left());
    std::optional<Language> fitting;
    const auto fits = [&](const OrderedJson& value, const Schema& part) {
        if ((json_type_of(value) & part.described) == 0) return true;
        if (value.is_number()) {
            return part.range.contains(value.get<long double>()) &&
                   (part.multiple_of == 0 || is_whole_number(value.get<double>() / part.multiple_of));
        }
        try {
            if (value.is_structured())
                throw Inexpressible("it has keywords for its lists or objects beside it");
            if (!fitting) fitting = matching(languages, patterns(schema), schema.counts(&Schema::length));
            return languages.contains(*fitting, value.get_ref<const std::string&>());
        } catch (const Inexpressible& reason) {
            reader_.cannot_enforce(*part.source, "enum", reason.what());
            return true;
        }
    };
    std::erase_if(*listed, [&](const OrderedJson* value) {
        return (json_type_of(*value) & types & schema.types) == 0 ||
               !std::ranges::all_of(schema.parts, [&](const Schema* part) { return fits(*value, *part); });
    });
    return listed;
}

}  // namespace inspan
