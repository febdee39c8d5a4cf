// Reads the keywords of a JSON schema, one object at a time.
#pragma once

#include "base/error.h"
#include "base/ordered_json.h"
#include "grammar/number_range.h"

namespace inspan {

// A set of the types of JSON values. JSON Schema's "number" is two of them.
using JsonTypes = unsigned;
namespace json_types {
constexpr JsonTypes null = 1, boolean = 2, integer = 4, fraction = 8, string = 16, array = 32, object = 64;
constexpr JsonTypes number = integer | fraction, all = 127;
}  // namespace json_types

JsonTypes json_type_of(const OrderedJson& value);

struct Counts {
    int64_t least = 0;
    int64_t most = unbounded;
};

struct Schema {
    using List = std::vector<const OrderedJson*>;
    struct Member {
        std::string_view name;
        const OrderedJson* schema;
    };

    const OrderedJson* source = nullptr;
    JsonTypes types = json_types::all;
    JsonTypes described = 0;  // the types that it has keywords for
    std::vector<List> enums;  // a value must be in each

    NumberRange range;
    double multiple_of = 0;

    Counts length;
    std::optional<std::string_view> pattern;
    std::optional<std::string_view> format;

    Counts item_count;
    List first_items;
    const OrderedJson* items = nullptr;
    bool unique_items = false;

    Counts member_count;
    bool lists_properties = false;
    std::vector<Member> properties;
    std::map<std::string_view, const OrderedJson*> by_name;
    std::vector<std::string_view> required;
    std::vector<Member> pattern_properties;
    const OrderedJson* other_properties = nullptr;
    const OrderedJson* property_names = nullptr;

    List all_of;  // with what $ref names
    List any_of;
    List one_of;

    // Apart from the last three.
    bool says_anything() const { return types != json_types::all || described != 0 || !enums.empty(); }
};

class SchemaReader {
public:
    // `root` must outlive this.
    SchemaReader(const OrderedJson& root, std::string origin, bool strict)
        : root_(root), origin_(std::move(origin)), strict_(strict) {}

    // Throws bad_input if it is malformed. The result lives as long as the reader.
    const Schema& read(const OrderedJson& part);

    bool is_strict() const { return strict_; }
    Error error(const OrderedJson& part, std::string_view problem) const;
    // Throws under `strict`. Otherwise the caller goes on without the keyword.
    void cannot_enforce(const OrderedJson& part, std::string_view keyword, std::string_view why = "") const;

private:
    class Keyword;
    // Null for a reference to another document, or to an anchor.
    const OrderedJson* resolve(const OrderedJson& part, std::string_view reference);
    const OrderedJson* child(const OrderedJson& parent, const std::string& name);

    const OrderedJson& root_;
    const std::string origin_;
    const bool strict_;
    std::map<const OrderedJson*, Schema> schemas_;
    std::map<const OrderedJson*, std::map<std::string_view, const OrderedJson*>> indexes_;
};

}  // namespace inspan
