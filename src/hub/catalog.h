// The shapes of well-known models, by name.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/model_spec.h"

namespace inspan {

std::vector<std::string> catalog_model_names();

// The entry in the form of a config.json, with its "name" and its hub "repository". Matches any
// spelling of a name, with or without a suffix such as "-Instruct".
std::optional<Json> find_catalog_entry(std::string_view name);
std::optional<ModelSpec> find_catalog_model(std::string_view name);

}  // namespace inspan
