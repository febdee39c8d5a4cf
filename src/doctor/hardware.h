// From what is known of a machine to the planner: its topology, and what its narrow links cost.
#pragma once

#include <functional>

#include "doctor/cards.h"
#include "doctor/finding.h"
#include "hub/outline.h"
#include "topology/catalog.h"

namespace inspan::doctor {

// Without the words that the driver and lspci add to a GPU's name.
std::string catalog_name(const std::string& name);

// Each GPU once, though tools may have named it both by number and by address.
std::vector<Card> distinct_cards(const Facts& facts);

// `look_up` gives the figures of a card, and the facts give its links.
Topology topology_of_cards(const HardwareCatalog& catalog, const Facts& facts, const std::vector<Card>& cards,
                           const std::function<DeviceSpec(const Card&)>& look_up);

// What the text leaves open is the catalog's usual value. Throws if it names no GPU, or an unknown one.
Topology topology_from_facts(const HardwareCatalog& catalog, const Facts& facts, const std::string& origin);

// For `plan --topology`: the output of tools, or else whatever topology_from_text takes.
Topology topology_from_any_file(const HardwareCatalog& catalog, const Path& path);

// Sets the cost of the first finding that is about a link. Without a model, it takes the largest of a few
// well-known ones that fits.
void price_links(std::vector<Finding>& findings, const Facts& facts,
                 const std::optional<ModelOutline>& model);

}  // namespace inspan::doctor
