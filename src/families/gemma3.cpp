// Gemma 3: five layers with a window to each without, and norms after the blocks as well as before them.
#include "families/family.h"

namespace inspan {
namespace {

void build_gemma3(Builder& model) {
    Settings& settings = model.settings;
    model.norms_add_one = true;
    model.embedding_scale = std::sqrt(static_cast<float>(model.width.size()));
    model.logit_cap = static_cast<float>(settings.number("final_logit_softcapping", 0));
    AttentionForm full(model, RopePairs::halves);
    full.norms = AttentionForm::Norms::of_each_head;
    // llama.cpp's files leave the scale out. Only the 27B model, known by its depth, has an unusual one.
    const int64_t divisor =
        model.layers == 62 ? model.width.size() / settings.integer("attention.head_count") : full.head_size;
    full.scale =
        static_cast<float>(settings.number("attention.scale", 1 / std::sqrt(std::max<int64_t>(divisor, 1))));
    AttentionForm windowed = full;
    windowed.window = settings.integer("attention.sliding_window", 0);
    windowed.rotation = window_rotation(settings, full.head_size);
    model.decoder([&](ValueId stream) {
        const bool has_window = windowed.window > 0 && is_windowed(settings, model.layer, 6);
        return doubly_normed_layer(model, stream, has_window ? windowed : full, [&](ValueId input) {
            return dense_mlp(model, model.norm(input, pre_feed_norm), {Gating::Kind::gelu});
        });
    });
}

void read_gemma3_config(Settings& settings) {
    const Fields config = settings.config();
    if (config.flag("use_bidirectional_attention", false))
        throw settings.refusal("'use_bidirectional_attention' is not supported");
    settings.set("attention.scale", 1 / std::sqrt(config.number("query_pre_attn_scalar")));
}

}  // namespace

// Published configurations leave out many sizes.
std::vector<Family> gemma3_families() {
    constexpr const char* defaults = R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "max_position_embeddings": 131072, "rope_theta": 1e6,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true})";
    return {{"gemma3", {"gemma3", "gemma3_text"}, build_gemma3, defaults, read_gemma3_config}};
}

}  // namespace inspan
