// Turns what the user typed for MODEL into a GGUF file on this machine.
#pragma once

#include <string>

#include "base/file.h"

namespace inspan {

constexpr const char* default_model = "hf:HuggingFaceTB/SmolLM2-135M-Instruct";

constexpr const char* default_synthetic_quant = "Q4_K_M";

struct ModelName {
    enum class Kind { path, hub, synthetic };
    Kind kind;
    std::string name;
    std::string quant;  // may be empty
};

ModelName parse_model_name(const std::string& text);

// Downloads, imports or generates the model if the cache does not have it yet.
Path locate_model(const ModelName& model);

}  // namespace inspan
