#include "hub/catalog.h"

#include "base/strings.h"
#include "families/describe.h"

namespace inspan {

// catalog.json: each entry is the model's config.json, or the changes from an entry that it is "like".
extern const char* const model_catalog_text;

namespace {

const Json& catalog() {
    static const Json json = Json::parse(model_catalog_text);
    return json;
}

Json entry_of(const std::string& name) {
    const Json& changes = catalog().at(name);
    Json entry = changes.contains("like") ? entry_of(changes["like"]) : Json::object();
    entry.update(changes);
    return entry;
}

std::string shape_key(std::string_view name) {
    std::string key = name_key(name.substr(name.rfind('/') + 1));
    if (key.starts_with("meta")) key.erase(0, 4);
    for (const std::string_view suffix :
         {"hf", "2507", "2512", "0528", "0324", "v01", "v03", "instruct", "thinking", "chat", "base", "it"}) {
        if (key.ends_with(suffix)) key.resize(key.size() - suffix.size());
    }
    return key;
}

}  // namespace

std::vector<std::string> catalog_model_names() {
    std::vector<std::string> names;
    for (const auto& item : catalog().items()) names.push_back(lower(item.key()));
    return names;
}

std::optional<Json> find_catalog_entry(std::string_view name) {
    for (const auto& item : catalog().items()) {
        if (shape_key(item.key()) != shape_key(name)) continue;
        Json entry = entry_of(item.key());
        entry["name"] = item.key();
        return entry;
    }
    return std::nullopt;
}

std::optional<ModelSpec> find_catalog_model(std::string_view name) {
    const std::optional<Json> entry = find_catalog_entry(name);
    if (!entry) return std::nullopt;
    return describe(Fields(*entry, "the model catalog"), entry->at("name"));
}

}  // namespace inspan
