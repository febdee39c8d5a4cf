// Named quantisations such as Q4_K_M: which type each tensor gets, and converting to and from it.
#pragma once

#include <ggml.h>

#include <span>
#include <string>
#include <string_view>

#include "graph/model_spec.h"

namespace inspan {

struct Quant {
    // Small, medium and large mixes raise ever more of the sensitive tensors to a finer type.
    enum class Mix { none, small, medium, large };

    std::string name;
    ggml_type type;
    Mix mix = Mix::none;
};

// Takes a mix or the name of any ggml type, in any letter case.
std::optional<Quant> find_quant(std::string_view name);
Quant quant_named(std::string_view name);
std::vector<std::string> quant_names();

// For rows that are not a whole number of blocks: a type with smaller blocks and no less precision.
ggml_type fitting_type(ggml_type type, int64_t columns);

// Chooses each tensor's type as llama-quantize does, so that sizes agree with published files.
void assign_types(ModelSpec& spec, const Quant& quant);

// Whether weights can be stored in this type, rather than only activations or indices.
bool is_weight_type(ggml_type type);

// The quantisation's name, or else "Q4_K and Q6_K": the types that hold most of the matrices' bytes.
std::string describe_types(const ModelSpec& spec);

// Both work on whole rows of `columns` values.
void encode_rows(ggml_type type, std::span<const float> values, int64_t columns, std::byte* encoded);
void decode_rows(ggml_type type, const std::byte* encoded, std::span<float> values);

}  // namespace inspan
