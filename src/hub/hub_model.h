// Chooses which files of a hub repository make up a model, and brings them into the cache.
#pragma once

#include <string>
#include <vector>

#include "formats/gguf_header.h"
#include "hub/hub.h"

namespace inspan {

// The parts of the GGUF model that `quant` names. Empty if the checkpoint should be imported instead.
std::vector<HubFile> choose_gguf(const HubRepository& repository, const std::string& quant);

// Without downloading the files.
std::vector<GgufHeader> read_gguf_headers(const HubRepository& repository, std::span<const HubFile> parts);

// Returns a GGUF file. A model that would not load is refused from its headers, and one that was fetched
// before opens with no network.
Path fetch_hub_model(const std::string& name, const std::string& quant);

}  // namespace inspan
