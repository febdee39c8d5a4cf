// Gemma 4: like Gemma 3, but full attention has larger heads of its own, and experts may work beside the MLP.
#include "families/family.h"

namespace inspan {
namespace {

constexpr Gating gelu{Gating::Kind::gelu};

ValueId mlp_and_experts(Builder& model, ValueId stream, const Routing& routing) {
    ValueId dense = dense_mlp(model, model.norm(stream, pre_feed_norm), gelu);
    if (routing.count == 0) return dense;
    dense = model.norm(dense, Names{"post_ffw_norm_1", "post_feedforward_layernorm_1"});
    Weight scale = model.vector({"ffn_gate_inp.scale", "router.scale", ""}, Role::norm, model.width);
    scale.factor = 1 / std::sqrt(static_cast<float>(model.width.size()));
    const Weight router =
        model.matrix({"ffn_gate_inp", "router.proj"}, Role::router, whole(routing.count), model.width);
    const ValueId routes =
        model.node(ops::Route(routing), {model.linear(model.norm(stream, scale), {router})}, {std::nullopt});
    const ValueId input = model.norm(stream, Names{"pre_ffw_norm_2", "pre_feedforward_layernorm_2"});
    const ExpertWeights weights(model, routing, "experts");
    model.scale_each(*weights.all[ops::Experts::down], "router.per_expert_scale");
    const ValueId routed = model.node(ops::Experts(routing, gelu), {input, routes}, weights.all);
    return model.add(dense, model.norm(routed, Names{"post_ffw_norm_2", "post_feedforward_layernorm_2"}));
}

void build_gemma4(Builder& model) {
    Settings& settings = model.settings;
    model.embedding_scale = std::sqrt(static_cast<float>(model.width.size()));
    model.logit_cap = static_cast<float>(settings.number("final_logit_softcapping", 30));
    AttentionForm full(model, RopePairs::halves);
    full.norms = AttentionForm::Norms::of_each_head;
    full.norms_values = true;
    full.scale = 1;
    AttentionForm windowed = full;
    full.axis = "global_heads";
    windowed.head_size = settings.integer("attention.key_length_swa");
    windowed.window = settings.integer("attention.sliding_window");
    windowed.rotation = window_rotation(settings, windowed.head_size);
    const Routing routing = routing_of(settings, {.normalized = true});
    model.decoder([&](ValueId stream) {
        const bool has_window = is_windowed(settings, model.layer, 6);
        AttentionForm form = has_window ? windowed : full;
        form.kv_heads = settings.of_layer("attention.head_count_kv", model.layer);
        form.keys_are_values =
            !model.has("attn_v.weight", has_window || !settings.config().flag("attention_k_eq_v", false));
        stream = doubly_normed_layer(model, stream, form,
                                     [&](ValueId input) { return mlp_and_experts(model, input, routing); });
        if (!model.has("layer_output_scale.weight", true)) return stream;
        return model.node(
            ops::Scale(), {stream},
            {model.vector({"layer_output_scale.weight", "layer_scalar", ""}, Role::norm, whole(1))});
    });
}

// The heads of full attention have keys of their own, or in newer files an entry for each such layer.
void read_gemma4_config(Settings& settings) {
    const Fields config = settings.config();
    if (config.text("use_bidirectional_attention", "") == "all")
        throw settings.refusal("'use_bidirectional_attention' is not supported for text");
    const int64_t layers = settings.integer("block_count");
    const int64_t usual_heads = settings.integer("attention.head_count_kv");
    const Fields last = config.object("per_layer_config").object(std::to_string(layers - 1));
    const int64_t full_heads =
        last.integer("num_key_value_heads", config.flag("attention_k_eq_v", false)
                                                ? config.integer("num_global_key_value_heads", usual_heads)
                                                : usual_heads);
    Json windowed;
    Json kv_heads;
    for (int64_t layer = 0; layer < layers; ++layer) {
        windowed.push_back(layer + 1 < layers && is_windowed(settings, layer, 6));
        kv_heads.push_back(windowed.back() == true ? usual_heads : full_heads);
    }
    settings.set("attention.sliding_window_pattern", windowed);
    settings.set("attention.head_count_kv", kv_heads);
    for (const char* key :
         {"attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"})
        settings.set(key, head_size_of(settings));
    settings.set("attention.key_length", last.integer("head_dim", config.integer("global_head_dim")));
    if (!config.flag("enable_moe_block", false)) settings.offer("expert_count", nullptr);
    // libllama insists on these, and would take no cap for one of 30.
    if (config.integer("hidden_size_per_layer_input") == 0)
        settings.set("embedding_length_per_layer_input", 0);
    settings.set("final_logit_softcapping", settings.number("final_logit_softcapping", 0));
}

}  // namespace

std::vector<Family> gemma4_families() {
    constexpr const char* defaults = R"({"head_dim": 256, "global_head_dim": 512, "sliding_window": 512,
        "hidden_size_per_layer_input": 256, "max_position_embeddings": 131072, "tie_word_embeddings": true,
        "hidden_activation": "gelu_pytorch_tanh",
        "rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}})";
    return {{"gemma4", {"gemma4", "gemma4_text"}, build_gemma4, defaults, read_gemma4_config}};
}

}  // namespace inspan
