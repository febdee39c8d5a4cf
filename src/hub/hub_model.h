// Chooses which files of a hub repository make up a model, and brings them into the cache.
#pragma once

#include <string>
#include <vector>

#include "hub/hub.h"

namespace inspan {

// The parts of the GGUF model that `quant` names. Empty if the checkpoint should be imported instead.
std::vector<HubFile> choose_gguf(const HubRepository& repository, const std::string& quant);

// Returns a GGUF file. A model that was fetched before opens with no network.
Path fetch_hub_model(const std::string& name, const std::string& quant);

}  // namespace inspan
