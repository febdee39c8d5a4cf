// From the headers of a GGUF model, in one part or several, to its ModelSpec.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "formats/gguf_header.h"
#include "model/spec.h"

namespace inspan {

// Each is held open, and a process may usually have 1,024 files open.
constexpr int64_t most_model_parts = 1000;

// The tensor in which GGUF keeps RopeConfig::divisors.
constexpr const char* rope_divisors_name = "rope_freqs.weight";

// Fastest-moving axis first. Experts, and the heads of some latent tensors, are a third axis.
std::array<int64_t, GGML_MAX_DIMS> gguf_shape(const TensorSpec& tensor);

// For "x-00002-of-00003.gguf", the names of all three parts; for any other name, that name.
std::vector<std::string> gguf_part_names(const std::string& name);

// Checks that the parts belong together and hold exactly the tensors that the architecture needs.
// RopeConfig::divisors is left empty, because it is not in the header.
ModelSpec spec_from_gguf(std::span<const GgufHeader> parts);

}  // namespace inspan
