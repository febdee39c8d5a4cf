#include "chat/answer/value_types.h"

#include <set>

namespace inspan {
namespace {

class TypeFinder {
public:
    explicit TypeFinder(const OrderedJson& root) : reader_(root, "", false) {}

    void add_parameters(const OrderedJson& part, ParameterTypes& found, int depth) {
        const Schema* schema = read(part, depth);
        if (schema == nullptr || !visited_.insert(schema).second) return;
        for (const auto& [name, property] : schema->properties)
            found.try_emplace(std::string(name), any_parameter_type).first->second &= types(*property, 0);
        for (const OrderedJson* each : schema->all_of) add_parameters(*each, found, depth + 1);
    }

private:
    const Schema* read(const OrderedJson& part, int depth) {
        try {
            return depth > max_json_depth ? nullptr : &reader_.read(part);
        } catch (const Error&) {
            return nullptr;
        }
    }

    // Remembering the answers keeps shared and circular references cheap.
    JsonTypes types(const OrderedJson& part, int depth) {
        const auto [known, is_new] = types_.try_emplace(&part, any_parameter_type);
        const Schema* schema = is_new ? read(part, depth) : nullptr;
        if (schema == nullptr) return known->second;
        JsonTypes allowed = schema->types | ((schema->types & json_types::boolean) != 0 ? either_boolean : 0);
        for (const OrderedJson* each : schema->all_of) allowed &= types(*each, depth + 1);
        for (const Schema::List& values : schema->enums) {
            JsonTypes listed = 0;
            for (const OrderedJson* value : values) listed |= json_type_of(*value);
            allowed &= listed;
        }
        for (const Schema::List* choices : {&schema->any_of, &schema->one_of}) {
            JsonTypes chosen = choices->empty() ? any_parameter_type : 0;
            for (const OrderedJson* each : *choices) chosen |= types(*each, depth + 1);
            allowed &= chosen;
        }
        return known->second = allowed;
    }

    SchemaReader reader_;
    std::set<const Schema*> visited_;
    std::map<const OrderedJson*, JsonTypes> types_;
};

}  // namespace

ParameterTypes parameter_types(const OrderedJson& schema) {
    ParameterTypes found;
    TypeFinder(schema).add_parameters(schema, found, 0);
    return found;
}

OrderedJson schema_of_types(const ParameterTypes& types) {
    // In the order of their bits.
    constexpr std::array names{"null", "boolean", "integer", "number", "string", "array", "object"};
    OrderedJson schema{{"type", "object"}};
    if (types.empty()) return schema;
    auto& properties = (schema["properties"] = OrderedJson::object()).get_ref<OrderedJson::object_t&>();
    for (const auto& [key, allowed] : types) {
        OrderedJson chosen = OrderedJson::array();
        for (size_t bit = 0; bit < names.size(); ++bit)
            if ((allowed >> bit & 1) != 0) chosen.push_back(names[bit]);
        if (!chosen.empty()) properties.emplace_back(key, OrderedJson{{"type", std::move(chosen)}});
    }
    return schema;
}

}  // namespace inspan
