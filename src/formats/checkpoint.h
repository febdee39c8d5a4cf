// Imports a Hugging Face checkpoint folder into the cache as GGUF.
#pragma once

#include <optional>
#include <string>

#include "base/json.h"
#include "formats/checkpoint_files.h"
#include "formats/quant.h"

namespace inspan {

constexpr Bytes most_config_bytes = 16 * mebibyte;

// Of a checkpoint's files, this is the one that people edit and paste.
Json read_config_json(const Path& path);

// Throws for a missing, misshapen or unknown tensor. It reads no weights, so the files may be on the hub.
void check_checkpoint(const Fields& config, const CheckpointFiles& files);

// Throws for a type that an import cannot make.
void check_import_quant(const Quant& quant);

// Returns the GGUF file, which is written only if the cache has none for these files as they are now.
// With no `quant`, the weights keep their type, but FP8 becomes Q8_0.
Path import_checkpoint(const Path& folder, const std::string& name, const std::optional<Quant>& quant);

}  // namespace inspan
