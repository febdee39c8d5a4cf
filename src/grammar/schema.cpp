#include "grammar/schema.h"

#include <charconv>
#include <cmath>

#include "base/strings.h"

namespace inspan {
namespace {

bool find_path(const OrderedJson& from, const OrderedJson& sought, std::string& path) {
    if (&from == &sought) return true;
    if (!from.is_structured()) return false;
    for (const auto& item : from.items()) {
        if (!find_path(item.value(), sought, path)) continue;
        path.insert(0, '/' + item.key().substr(0, 64));
        return true;
    }
    return false;
}

// A step of a JSON pointer in a URL's fragment.
std::string unescaped_step(std::string_view step) {
    std::string name;
    for (size_t i = 0; i < step.size(); ++i) {
        const std::string next(step.substr(i + 1, 2));
        unsigned code = 0;
        if (step[i] == '~' && (next.starts_with('0') || next.starts_with('1'))) {
            name += step[++i] == '0' ? '~' : '/';
        } else if (step[i] == '%' && next.size() == 2 &&
                   std::from_chars(next.data(), next.data() + 2, code, 16).ptr == next.data() + 2) {
            name += static_cast<char>(code);
            i += 2;
        } else {
            name += step[i];
        }
    }
    return name;
}

bool is_true_schema(const OrderedJson& schema) {
    return schema.is_object() ? schema.empty() : schema == true;
}

}  // namespace

JsonTypes json_type_of(const OrderedJson& value) {
    using namespace json_types;
    if (value.is_number()) return value.get<double>() == std::floor(value.get<double>()) ? integer : fraction;
    if (value.is_structured()) return value.is_array() ? array : object;
    return value.is_string() ? string : value.is_boolean() ? boolean : null;
}

// Adds one keyword to a Schema. Those that JSON Schema does not define only annotate.
class SchemaReader::Keyword {
public:
    Keyword(SchemaReader& reader, Schema& schema, std::string_view name, const OrderedJson& value)
        : reader_(reader), schema_(schema), name_(name), value_(value) {}

    void read() {
        if (name_ == "const") schema_.enums.push_back({&value_});
        if (value_.is_null()) return;
        if (of_numbers()) schema_.described |= json_types::number;
        if (of_strings()) schema_.described |= json_types::string;
        if (of_arrays()) schema_.described |= json_types::array;
        if (of_objects()) schema_.described |= json_types::object;
        if (name_ == "type") schema_.types &= types(value_);
        if (name_ == "enum") schema_.enums.push_back(list());
        if (name_ == "format") schema_.format = text(value_);
        of_other_schemas();
    }

private:
    void expect(bool holds, std::string_view what) const {
        if (!holds) throw reader_.error(*schema_.source, fmt::format("'{}' must be {}", name_, what));
    }

    std::string_view text(const OrderedJson& value) const {
        expect(value.is_string(), &value == &value_ ? "a string" : "a list of strings");
        return value.get_ref<const std::string&>();
    }

    Schema::List list() const {
        expect(value_.is_array(), "a list");
        Schema::List items;
        for (const OrderedJson& item : value_) items.push_back(&item);
        return items;
    }

    std::vector<Schema::Member> members() const {
        expect(value_.is_object(), "an object");
        std::vector<Schema::Member> all;
        for (auto item = value_.begin(); item != value_.end(); ++item) all.push_back({item.key(), &*item});
        return all;
    }

    JsonTypes types(const OrderedJson& value) const {
        using namespace json_types;
        static const std::map<std::string_view, JsonTypes> named{
            {"null", null},     {"boolean", boolean}, {"integer", integer}, {"number", number},
            {"string", string}, {"array", array},     {"object", object}};
        JsonTypes all_named = 0;
        for (const OrderedJson* name : value.is_array() ? list() : Schema::List{&value}) {
            const auto found = named.find(text(*name));
            expect(found != named.end(), "null, boolean, integer, number, string, array or object");
            all_named |= found->second;
        }
        return all_named;
    }

    bool counts(std::string_view noun, Counts& counts) const {
        if (!name_.ends_with(noun) || name_.size() != noun.size() + 3) return false;
        if (!name_.starts_with("min") && !name_.starts_with("max")) return false;
        expect(json_type_of(value_) == json_types::integer && value_.get<double>() >= 0, "a count");
        // No answer is that long.
        const bool is_vast = value_.get<double>() >= INT32_MAX;
        if (name_.starts_with("min")) {
            counts.least = is_vast ? INT32_MAX : value_.get<int64_t>();
        } else if (!is_vast) {
            counts.most = value_.get<int64_t>();
        }
        return true;
    }

    bool of_numbers() {
        if (name_ == "multipleOf") {
            expect(value_.is_number() && value_.get<double>() > 0, "a positive number");
            schema_.multiple_of = value_.get<double>();
            return true;
        }
        const bool is_lower = name_ == "minimum" || name_ == "exclusiveMinimum";
        if (!is_lower && name_ != "maximum" && name_ != "exclusiveMaximum") return false;
        const bool is_exclusive = name_.starts_with("exclusive");
        const OrderedJson* bound = &value_;
        // In draft 4 and OpenAPI 3.0 it is a flag beside the bound.
        if (is_exclusive && value_.is_boolean()) {
            const auto beside = schema_.source->find(is_lower ? "minimum" : "maximum");
            if (value_ == false || beside == schema_.source->end()) return false;
            bound = &*beside;
        }
        expect(bound->is_number(), "a number");
        const NumberBound read{bound->get<long double>(), is_exclusive};
        is_lower ? schema_.range.raise(read) : schema_.range.lower(read);
        return true;
    }

    bool of_strings() {
        if (name_ == "pattern") schema_.pattern = text(value_);
        return name_ == "pattern" || name_ == "format" || counts("Length", schema_.length);
    }

    bool of_arrays() {
        if (name_ == "prefixItems" || (name_ == "items" && value_.is_array())) {
            schema_.first_items = list();
        } else if (name_ == "items" || (name_ == "additionalItems" && has_list_of_items())) {
            schema_.items = &value_;
        } else if (name_ == "uniqueItems") {
            schema_.unique_items = value_ == true;
        } else {
            return counts("Items", schema_.item_count);
        }
        return true;
    }

    bool has_list_of_items() const {
        return schema_.source->contains("items") && schema_.source->at("items").is_array();
    }

    bool of_objects() {
        if (name_ == "properties") {
            schema_.lists_properties = true;
            schema_.properties = members();
            for (const auto& [name, schema] : schema_.properties) schema_.by_name[name] = schema;
        } else if (name_ == "required" && !value_.is_boolean()) {  // tools in the wild have draft 3's flag
            for (const OrderedJson* name : list()) schema_.required.push_back(text(*name));
        } else if (name_ == "patternProperties") {
            schema_.pattern_properties = members();
        } else if (name_ == "additionalProperties") {
            schema_.other_properties = &value_;
        } else if (name_ == "propertyNames") {
            schema_.property_names = &value_;
        } else {
            return counts("Properties", schema_.member_count);
        }
        return true;
    }

    void of_other_schemas() {
        static constexpr std::array<std::string_view, 10> beyond_grammars{
            "not",          "if",          "contains",      "dependentRequired",     "dependentSchemas",
            "dependencies", "$dynamicRef", "$recursiveRef", "unevaluatedProperties", "unevaluatedItems"};
        if (name_ == "$ref") {
            const OrderedJson* target = reader_.resolve(*schema_.source, text(value_));
            if (target != nullptr) schema_.all_of.push_back(target);
        } else if (name_ == "allOf" || name_ == "anyOf" || name_ == "oneOf") {
            const Schema::List parts = list();
            expect(!parts.empty(), "a list of at least one schema");
            Schema::List& kept = name_ == "allOf"   ? schema_.all_of
                                 : name_ == "anyOf" ? schema_.any_of
                                                    : schema_.one_of;
            kept.insert(kept.end(), parts.begin(), parts.end());
        } else if (name_ == "not" && is_true_schema(value_)) {
            schema_.types = 0;
        } else if (std::ranges::count(beyond_grammars, name_) > 0) {
            reader_.cannot_enforce(*schema_.source, name_);
        }
    }

    SchemaReader& reader_;
    Schema& schema_;
    const std::string_view name_;
    const OrderedJson& value_;
};

const Schema& SchemaReader::read(const OrderedJson& part) {
    if (const auto found = schemas_.find(&part); found != schemas_.end()) return found->second;
    Schema schema{&part};
    if (part.is_object()) {
        for (auto item = part.begin(); item != part.end(); ++item)
            Keyword(*this, schema, item.key(), *item).read();
    } else if (!part.is_boolean()) {
        throw error(part, "a schema must be an object or a boolean");
    } else if (part == false) {
        schema.types = 0;
    }
    return schemas_[&part] = std::move(schema);
}

Error SchemaReader::error(const OrderedJson& part, std::string_view problem) const {
    std::string path;
    find_path(root_, part, path);
    return bad_input("{}{}{}: {}", origin_, path.empty() ? "" : " at #", path, problem);
}

void SchemaReader::cannot_enforce(const OrderedJson& part, std::string_view keyword,
                                  std::string_view why) const {
    if (!strict_) return;
    throw error(part, fmt::format("'{}' cannot be enforced{}{}. Remove it, or turn off strict", keyword,
                                  why.empty() ? "" : ": ", why));
}

const OrderedJson* SchemaReader::resolve(const OrderedJson& part, std::string_view reference) {
    if (reference == "#") return &root_;
    if (!reference.starts_with("#/")) {
        cannot_enforce(part, "$ref", "only references that begin with #/ are followed");
        return nullptr;
    }
    const OrderedJson* target = &root_;
    for (std::string_view rest = reference.substr(1); !rest.empty() && target != nullptr;) {
        const std::string_view step = rest.substr(1, rest.find('/', 1) - 1);
        rest.remove_prefix(step.size() + 1);
        target = child(*target, unescaped_step(step));
    }
    if (target == nullptr)
        throw error(part, fmt::format("'$ref' names {:.200}, which is not there", reference));
    return target;
}

const OrderedJson* SchemaReader::child(const OrderedJson& parent, const std::string& name) {
    if (parent.is_array()) {
        const int64_t index = parse_integer(name).value_or(-1);
        return index >= 0 && index < std::ssize(parent) ? &parent[index] : nullptr;
    }
    auto& index = indexes_[&parent];
    if (parent.is_object() && index.empty()) {
        for (auto item = parent.begin(); item != parent.end(); ++item) index[item.key()] = &*item;
    }
    const auto found = index.find(name);
    return found == index.end() ? nullptr : found->second;
}

}  // namespace inspan
