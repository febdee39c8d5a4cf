#include "grammar/json_schema.h"

#include <deque>
#include <ranges>
#include <set>

#include "grammar/pattern.h"
#include "grammar/schema_scalars.h"

namespace inspan {
namespace {

constexpr int max_schema_nesting = 256;

// With no `type`, a schema that describes only objects is taken to want one.
JsonTypes types_to_write(const SchemaCase& schema) {
    JsonTypes described = 0;
    for (const Schema* part : schema.parts) described |= part->described;
    return schema.types == json_types::all && described != 0 ? described : schema.types;
}

std::string gbnf_either(const std::string& first, const std::string& second) {
    return first.empty() || second.empty() ? first + second : first + " | " + second;
}

}  // namespace

class SchemaCompiler::State {
public:
    State(Gbnf& grammar, const OrderedJson& schema, std::string origin, bool strict, JsonStyle style)
        : grammar_(grammar),
          root_(schema),
          reader_(schema, std::move(origin), strict),
          finder_(reader_, grammar),
          text_(grammar, std::move(style)),
          scalars_(reader_, grammar, text_) {}

    std::string value(const OrderedJson& part, JsonTypes types) {
        std::string expression = value(cases_of(part), types);
        if (expression.empty() && types == json_types::all)
            throw reader_.error(part, "no value fits this schema");
        return expression;
    }

    std::string bare_string_through(const OrderedJson& part, StringEnd end) {
        std::vector<Gbnf::Sequence> options;
        std::vector<std::string> texts;
        for (const SchemaCase& schema : cases_of(part)) {
            if (const std::optional<Schema::List> values = scalars_.values(schema, json_types::string)) {
                for (const OrderedJson* value : *values) {
                    std::string text = value->get<std::string>().append(end.padding).append(end.mark);
                    if (text.find(end.mark) + end.mark.size() == text.size())
                        texts.push_back(std::move(text));
                }
            } else if ((types_to_write(schema) & json_types::string) != 0) {
                offer(options, scalars_.string(schema, end));
            }
        }
        if (!texts.empty()) offer(options, grammar_.one_of_texts(texts));
        return grammar_.one_of(std::move(options));
    }

    std::vector<Property> properties() {
        SchemaCases all = finder_.cases({&root_});
        std::erase_if(all, [](const SchemaCase& each) { return (each.types & json_types::object) == 0; });
        if (all.empty()) throw reader_.error(root_, "no object fits this schema");
        if (all.size() > 1)
            reader_.cannot_enforce(root_, "anyOf", "this model's calls cannot choose at the top");
        std::vector<Property> found;
        std::map<std::string_view, size_t> places;
        std::vector<size_t> demands;  // how many cases require each
        for (const SchemaCase& schema : all) {
            for (const auto& [name, is_required] : names_of(schema)) {
                const auto [place, is_new] = places.try_emplace(name, found.size());
                if (is_new) {
                    found.push_back({std::string(name), &stand_ins_.emplace_back(true)});
                    demands.push_back(0);
                }
                Property& property = found[place->second];
                property.required = is_required && ++demands[place->second] == all.size();
                std::ranges::copy(finder_.cases(finder_.member(schema, name)),
                                  std::back_inserter(cases_of_properties_[property.schema]));
            }
        }
        std::erase_if(found,
                      [&](const Property& each) { return !each.required && cases_of(*each.schema).empty(); });
        return found;
    }

private:
    struct Name {
        std::string_view text;
        bool is_required;
    };
    struct Member {
        Gbnf::Sequence written;  // after the start of its key
        bool is_required;
    };
    struct Compiled {
        std::string expression;
        bool is_done = false;
    };

    static void offer(std::vector<Gbnf::Sequence>& options, const std::string& expression) {
        if (!expression.empty()) options.push_back({expression});
    }

    SchemaCases cases_of(const OrderedJson& part) {
        const auto found = cases_of_properties_.find(&part);
        return found != cases_of_properties_.end() ? found->second : finder_.cases({&part});
    }

    std::string value(const Schema::List& schemas) { return value(finder_.cases(schemas), json_types::all); }

    std::string value(const SchemaCases& cases, JsonTypes types) {
        const auto [entry, is_new] = compiled_.try_emplace({cases, types});
        Compiled& compiled = entry->second;
        if (!is_new) {
            if (!compiled.is_done && compiled.expression.empty())
                compiled.expression = grammar_.declare("self");
            return compiled.expression;
        }
        std::string body;
        try {
            if (++nesting_ > max_schema_nesting)
                throw reader_.error(root_,
                                    fmt::format("its schemas nest more than {} deep", max_schema_nesting));
            body = choice(cases, types);
            --nesting_;
            if (body.empty() && !compiled.expression.empty())
                throw reader_.error(*cases[0].parts[0]->source, "no value fits this schema");
        } catch (const Error&) {
            // The grammar may go on without this schema, and its rules must then all be defined.
            if (!compiled.expression.empty()) grammar_.define(compiled.expression, "\"null\"");
            throw;
        }
        compiled.expression.empty() ? void(compiled.expression = body)
                                    : grammar_.define(compiled.expression, body);
        compiled.is_done = true;
        return compiled.expression;
    }

    std::string choice(const SchemaCases& cases, JsonTypes allowed) {
        std::vector<Gbnf::Sequence> options;
        Schema::List listed;
        for (const SchemaCase& schema : cases) {
            if (schema.parts.empty() && allowed == json_types::all) return text_.any_value(nesting_ - 1);
            if (const std::optional<Schema::List> values = scalars_.values(schema, allowed)) {
                listed.insert(listed.end(), values->begin(), values->end());
                continue;
            }
            const JsonTypes types = types_to_write(schema) & allowed;
            if ((types & json_types::null) != 0) offer(options, R"("null")");
            if ((types & json_types::boolean) != 0)
                offer(options, grammar_.rule("flag", R"("true" | "false")"));
            if ((types & json_types::number) != 0)
                offer(options, scalars_.number(schema, (types & json_types::fraction) == 0));
            if ((types & json_types::string) != 0) offer(options, scalars_.string(schema));
            if ((types & json_types::array) != 0) offer(options, array(schema));
            if ((types & json_types::object) != 0) options.push_back(object(schema));
        }
        offer(options, text_.one_of(listed));
        std::erase(options, Gbnf::Sequence());
        return grammar_.one_of(std::move(options));
    }

    std::string item(const SchemaCase& schema, size_t index) {
        Schema::List schemas;
        for (const Schema* part : schema.parts) {
            const OrderedJson* own =
                index < part->first_items.size() ? part->first_items[index] : part->items;
            if (own != nullptr) schemas.push_back(own);
        }
        return value(schemas);
    }

    std::string array(const SchemaCase& schema) {
        auto [least, most] = schema.counts(&Schema::item_count);
        size_t listed = 1;  // the first item has no comma before it
        for (const Schema* part : schema.parts) {
            listed = std::max(listed, part->first_items.size());
            if (part->unique_items && most > 1) reader_.cannot_enforce(*part->source, "uniqueItems");
        }
        std::vector<std::string> items;  // the one after those listed is repeated
        while (items.size() <= listed && std::ssize(items) < most) {
            std::string next = item(schema, items.size());
            next.empty() ? void(most = std::ssize(items)) : items.push_back(std::move(next));
        }
        if (least > most) return "";
        std::string rest;
        for (int64_t i = std::ssize(items) - 1; i > 0; --i) {
            const std::string next = text_.comma() + ' ' + items[i];
            rest = std::cmp_equal(i, listed)
                       ? grammar_.repeat(next, std::max<int64_t>(least - i, 0),
                                         most == unbounded ? most : most - i)
                       : grammar_.rule("items", fmt::format("{} {}{}", next, rest, i < least ? "" : " |"));
        }
        const std::string inside =
            items.empty() ? ""
                          : fmt::format("({} {} {}){}", items[0], rest, text_.space(), least > 0 ? "" : "?");
        return grammar_.rule("array", fmt::format(R"("[" {} {} "]")", text_.space(), inside));
    }

    std::vector<Name> names_of(const SchemaCase& schema) {
        std::set<std::string_view> required;
        std::set<std::string_view> seen;
        std::vector<Name> names;
        const auto add = [&](std::string_view name) {
            grammar_.count_steps(1 + name.size() / 16);
            if (seen.insert(name).second) names.push_back({name, required.contains(name)});
        };
        for (const Schema* part : schema.parts) required.insert(part->required.begin(), part->required.end());
        for (const Schema* part : schema.parts) {
            for (const Schema::Member& property : part->properties) add(property.name);
        }
        for (const Schema* part : schema.parts) std::ranges::for_each(part->required, add);
        return names;
    }

    Language allowed_names(Languages& languages, const SchemaCase& schema) {
        Schema::List schemas;
        for (const Schema* part : schema.parts) {
            if (part->property_names != nullptr) schemas.push_back(part->property_names);
        }
        std::vector<Language> options;
        for (const SchemaCase& each : finder_.cases(schemas))
            options.push_back(scalars_.strings(languages, each));
        return languages.any_of(options);
    }

    bool allows_name(const SchemaCase& schema, std::string_view name) {
        const auto part = std::ranges::find_if(schema.parts, &Schema::property_names);
        try {
            if (part == schema.parts.end()) return true;
            Languages languages(grammar_.effort_left());
            return languages.contains(allowed_names(languages, schema), name);
        } catch (const Inexpressible& reason) {
            reader_.cannot_enforce(*(*part)->source, "propertyNames", reason.what());
            return true;
        }
    }

    // A member that has none of these names, and matches no pattern but `chosen`, which may be null.
    std::string other_member(const SchemaCase& schema, std::span<const Name> names,
                             const Schema::Member* chosen) {
        Schema::List schemas;
        for (const Schema* part : schema.parts) {
            const bool owns =
                std::ranges::any_of(part->pattern_properties, [&](auto& each) { return &each == chosen; });
            const OrderedJson* own = owns ? chosen->schema : part->other_properties;
            if (own != nullptr) schemas.push_back(own);
        }
        const std::string held = value(schemas);
        if (held.empty()) return "";
        try {
            Languages languages(grammar_.effort_left());
            std::vector<Language> demands{allowed_names(languages, schema)};
            std::vector<Language> excluded;
            for (const Name& name : names) excluded.push_back(languages.text(name.text));
            for (const Schema* part : schema.parts) {
                for (const Schema::Member& each : part->pattern_properties)
                    (&each == chosen ? demands : excluded).push_back(read_pattern(languages, each.name));
            }
            demands.push_back(languages.other_than(languages.any_of(excluded)));
            const std::string key = text_.key(languages, languages.all_of(demands));
            return key.empty() ? "" : fmt::format("{} {} {}", key, text_.colon(), held);
        } catch (const Inexpressible& reason) {
            reader_.cannot_enforce(*schema.parts[0]->source,
                                   chosen != nullptr ? "patternProperties" : "additionalProperties",
                                   reason.what());
            return fmt::format("{} {} {}", text_.any_key(), text_.colon(), held);
        }
    }

    // Beside a list of properties, others are written only if the schema speaks of them.
    std::string other_members(const SchemaCase& schema, std::span<const Name> names) {
        std::vector<Gbnf::Sequence> options;
        bool is_listed = false;
        for (const Schema* part : schema.parts) {
            is_listed = is_listed || part->lists_properties || !part->pattern_properties.empty();
            grammar_.count_steps(part->pattern_properties.size() * part->pattern_properties.size());
            for (const Schema::Member& each : part->pattern_properties)
                offer(options, other_member(schema, names, &each));
        }
        if (!is_listed || std::ranges::any_of(schema.parts, &Schema::other_properties))
            offer(options, other_member(schema, names, nullptr));
        return grammar_.one_of(std::move(options));
    }

    // It is empty if no object fits.
    Gbnf::Sequence object(const SchemaCase& schema) {
        const std::vector<Name> names = names_of(schema);
        std::vector<Member> members;
        for (const auto& [name, is_required] : names) {
            const std::string held = allows_name(schema, name) ? value(finder_.member(schema, name)) : "";
            if (held.empty() && is_required) return {};
            if (!held.empty()) members.push_back({{text_.key_rest(name), text_.colon(), held}, is_required});
        }
        const auto [least, most] = schema.counts(&Schema::member_count);
        const int64_t required = std::ranges::count_if(members, &Member::is_required);
        if (std::max(least, required) > most) return {};
        if (least > std::max<int64_t>(required, 1))
            reader_.cannot_enforce(*schema.parts[0]->source, "minProperties");
        if (most < std::ssize(members)) reader_.cannot_enforce(*schema.parts[0]->source, "maxProperties");
        const int64_t room = most == unbounded ? most : most - std::ssize(members);
        std::string others = room > 0 ? other_members(schema, names) : "";
        if (!others.empty())
            others +=
                ' ' + grammar_.repeat(text_.comma() + ' ' + others, 0, room == unbounded ? room : room - 1);
        return in_braces(members, others, least == 0);
    }

    // The required members at the start stay in the sequence, so that objects which begin alike share them.
    Gbnf::Sequence in_braces(std::span<const Member> members, const std::string& others, bool may_be_empty) {
        Gbnf::Sequence whole{R"("{")", text_.space()};
        bool has_begun = false;
        for (; !members.empty() && members[0].is_required; members = members.subspan(1)) {
            if (std::exchange(has_begun, true)) whole.push_back(text_.comma());
            whole.push_back(text_.key_start());
            whole.insert(whole.end(), members[0].written.begin(), members[0].written.end());
        }
        const std::string close = text_.space() + R"( "}")";
        // From the last member back. They share the start of their keys, so that spaces before it cost
        // little.
        std::string named;
        bool may_close = true;
        const auto from_member = [&] {
            return gbnf_either(named.empty() ? "" : text_.key_start() + ' ' + named,
                               others.empty() || !may_close ? "" : others + ' ' + close);
        };
        const auto after_member = [&] {
            const std::string next = from_member();
            const std::string more = next.empty() ? "" : fmt::format("{} ({})", text_.comma(), next);
            return grammar_.rule("next", gbnf_either(more, may_close ? close : ""));
        };
        for (const auto& [written, is_required] : std::views::reverse(members)) {
            const std::string own = fmt::format("{} {}", fmt::join(written, " "), after_member());
            named = grammar_.rule("member", gbnf_either(own, is_required ? "" : named));
            may_close = may_close && !is_required;
        }
        const std::string rest = has_begun
                                     ? after_member()
                                     : gbnf_either(from_member(), may_close && may_be_empty ? R"("}")" : "");
        if (rest.empty()) return {};
        whole.push_back(has_begun ? rest : grammar_.rule("members", rest));
        return whole;
    }

    Gbnf& grammar_;
    const OrderedJson& root_;
    SchemaReader reader_;
    CaseFinder finder_;
    JsonText text_;
    ScalarRules scalars_;
    std::map<std::pair<SchemaCases, JsonTypes>, Compiled> compiled_;
    int nesting_ = 0;
    // A property may be described in several places, so properties() gives a stand-in for its schema.
    std::deque<OrderedJson> stand_ins_;
    std::map<const OrderedJson*, SchemaCases> cases_of_properties_;
};

SchemaCompiler::SchemaCompiler(Gbnf& grammar, const OrderedJson& schema, std::string origin, bool strict,
                               JsonStyle style)
    : state_(std::make_unique<State>(grammar, schema, std::move(origin), strict, std::move(style))) {}

SchemaCompiler::~SchemaCompiler() = default;

std::string SchemaCompiler::value(const OrderedJson& part) {
    return state_->value(part, json_types::all);
}

std::string SchemaCompiler::bare_string_through(const OrderedJson& part, std::string_view end,
                                                std::string_view padding) {
    return state_->bare_string_through(part, {end, padding});
}

std::string SchemaCompiler::other_than_string(const OrderedJson& part) {
    return state_->value(part, json_types::all & ~json_types::string);
}

std::vector<SchemaCompiler::Property> SchemaCompiler::properties() {
    return state_->properties();
}

}  // namespace inspan
