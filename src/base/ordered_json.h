// JSON whose objects keep the order of their keys, as a schema's must: models see and write them in that
// order.
#pragma once

#include "base/json.h"

namespace inspan {

// Finding a key takes time in proportion to the object's size, so walk large objects instead.
using OrderedJson = nlohmann::ordered_json;

// As parse_json, and in linear time. Of two equal keys, the later value wins.
OrderedJson parse_ordered_json(std::string_view text, std::string_view origin);

// Bytes that are not UTF-8 become U+FFFD.
std::string dump_ordered_json(const OrderedJson& json);

}  // namespace inspan
