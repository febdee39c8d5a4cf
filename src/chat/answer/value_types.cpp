#include "chat/answer/value_types.h"

#include <cmath>
#include <set>

namespace inspan {
namespace {

constexpr std::array<std::pair<std::string_view, ValueTypes>, 7> type_names{{
    {"string", value_type::string},
    {"integer", value_type::integer},
    {"number", value_type::integer | value_type::fraction},
    {"boolean", value_type::yes | value_type::no},
    {"null", value_type::null},
    {"array", value_type::array},
    {"object", value_type::object},
}};

ValueTypes named_types(const OrderedJson& name) {
    for (const auto& [each, types] : type_names)
        if (name.is_string() && name.get_ref<const std::string&>() == each) return types;
    return value_type::any;
}

class TypeFinder {
public:
    explicit TypeFinder(const OrderedJson& root) : root_(root) {}

    void add_parameters(const OrderedJson& schema, ParameterTypes& found, int depth) {
        if (!schema.is_object() || depth > max_json_depth || !visited_.insert(&schema).second) return;
        for (const auto& [keyword, value] : schema.items()) {
            if (keyword == "$ref") add_parameters(target(value), found, depth + 1);
            if (keyword == "allOf")
                for (const OrderedJson& part : value) add_parameters(part, found, depth + 1);
            if (keyword != "properties" || !value.is_object()) continue;
            for (const auto& [key, property] : value.items())
                found.try_emplace(key, value_type::any).first->second &= types(property, 0);
        }
    }

private:
    // Remembering the answers keeps shared and circular references cheap.
    ValueTypes types(const OrderedJson& schema, int depth) {
        if (!schema.is_object() || depth > max_json_depth) return value_type::any;
        const auto [known, is_new] = types_.try_emplace(&schema, value_type::any);
        if (!is_new) return known->second;
        ValueTypes allowed = value_type::any;
        for (const auto& [keyword, value] : schema.items()) allowed &= types(keyword, value, depth + 1);
        if (const auto nullable = schema.find("nullable"); nullable != schema.end() && *nullable == true)
            allowed |= value_type::null;
        return known->second = allowed;
    }

    ValueTypes types(std::string_view keyword, const OrderedJson& value, int depth) {
        if (keyword == "const") return type_of_value(value);
        if (keyword == "$ref") return types(target(value), depth);
        ValueTypes found = 0;
        // A loop over a string visits that string, so "type" may be one or a list.
        if (keyword == "type") {
            for (const OrderedJson& name : value) found |= named_types(name);
        } else if (keyword == "enum") {
            for (const OrderedJson& choice : value) found |= type_of_value(choice);
        } else if (keyword == "anyOf" || keyword == "oneOf") {
            for (const OrderedJson& choice : value) found |= types(choice, depth);
        } else {
            found = value_type::any;
        }
        if (keyword == "allOf")
            for (const OrderedJson& part : value) found &= types(part, depth);
        return found;
    }

    // Null unless it lies inside the schema.
    const OrderedJson& target(const OrderedJson& reference) const {
        static const OrderedJson none;
        if (!reference.is_string() || !reference.get_ref<const std::string&>().starts_with('#')) return none;
        try {
            return root_.at(OrderedJson::json_pointer(reference.get<std::string>().substr(1)));
        } catch (const OrderedJson::exception&) {
            return none;
        }
    }

    const OrderedJson& root_;
    std::set<const OrderedJson*> visited_;
    std::map<const OrderedJson*, ValueTypes> types_;
};

}  // namespace

ValueTypes type_of_value(const OrderedJson& value) {
    if (value.is_boolean()) return value.get<bool>() ? value_type::yes : value_type::no;
    if (!value.is_number()) return named_types(value.type_name());
    const double number = value.get<double>();
    return number == std::floor(number) ? value_type::integer : value_type::fraction;
}

ParameterTypes parameter_types(const OrderedJson& schema) {
    ParameterTypes found;
    TypeFinder(schema).add_parameters(schema, found, 0);
    return found;
}

OrderedJson schema_of_types(const ParameterTypes& types) {
    OrderedJson schema{{"type", "object"}};
    if (types.empty()) return schema;
    auto& properties = (schema["properties"] = OrderedJson::object()).get_ref<OrderedJson::object_t&>();
    for (const auto& [key, allowed] : types) {
        OrderedJson names = OrderedJson::array();
        for (const auto& [name, bits] : type_names)
            if (name == "number" ? (allowed & value_type::fraction) != 0 : (allowed & bits) != 0)
                names.push_back(name);
        if (!names.empty()) properties.emplace_back(key, OrderedJson{{"type", std::move(names)}});
    }
    return schema;
}

}  // namespace inspan
