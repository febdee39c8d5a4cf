// Ministral 3 and Devstral 2: Llama's layers, with queries that grow with their position.
#include "families/family.h"

namespace inspan {
namespace {

void build_ministral(Builder& model) {
    Settings& settings = model.settings;
    AttentionForm form(model, RopePairs::adjacent);
    // Here the multiplier is in tenths, and takes back YaRN's growth.
    Rotation rotation = *form.rotation;
    rotation.magnitude /= static_cast<float>(
        yarn_magnitude(settings, 0.1 * settings.number("rope.scaling.yarn_log_multiplier", 0)));
    form.rotation = std::make_shared<Rotation>(std::move(rotation));
    form.window = settings.integer("attention.sliding_window", 0);
    if (const double growth = settings.number("attention.temperature_scale", 0); growth != 0)
        form.growth = {static_cast<float>(growth), settings.integer("rope.scaling.original_context_length")};
    usual_decoder(model, form, {});
}

}  // namespace

std::vector<Family> ministral_families() {
    constexpr const char* defaults =
        R"({"head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
                            "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}})";
    return {{"mistral3", {"ministral3"}, build_ministral, defaults}};
}

}  // namespace inspan
