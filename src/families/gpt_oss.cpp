// gpt-oss: attention with sinks, a window in every other layer, and experts with biases and clamped gates.
#include "families/family.h"

namespace inspan {
namespace {

// A checkpoint takes the gate's and up's rows in turn, and keeps experts transposed unless they are
// quantised.
void declare_biased(Builder& model, ExpertWeights& weights, ops::Experts::Weights part) {
    const bool is_down = part == ops::Experts::down;
    const Weight weight = *weights.all[part];
    const std::string name =
        model.in_checkpoint(is_down ? "mlp.experts.down_proj" : "mlp.experts.gate_up_proj");
    const int64_t count = weights.experts.size();
    const int64_t outputs = (is_down ? 1 : 2) * weight.rows.size();
    const int64_t inputs = weight.columns.size();
    const Source::Order order = is_down ? Source::Order() : order_of(weights.channels.times(1, part, 2));
    model.sources(weight) = {
        {.name = name, .shape = {count, outputs, inputs}, .row = order, .only_packed = true},
        {.name = name, .shape = {count, inputs, outputs}, .row = order, .transposed = true}};
    Weight bias =
        model.matrix({std::array{"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"}[part], "", ".bias"},
                     Role::bias, weights.experts, is_down ? model.width : weights.channels);
    model.sources(bias) = {{.name = name + "_bias", .shape = {count, outputs}, .column = order}};
    if (is_down) bias.added_once = weights.channels.bands[0].axis;
    weights.all[ops::Experts::gate_bias + part] = bias;
}

ValueId biased_experts(Builder& model, ValueId input, const ops::Experts& op) {
    const ValueId logits = model.linear(input, model.projection({"ffn_gate_inp", "mlp.router"}, Role::router,
                                                                whole(op.routing.count), model.width, true));
    const ValueId routes = model.node(ops::Route(op.routing), {logits}, {std::nullopt});
    ExpertWeights weights(model, op.routing);
    for (const auto part : {ops::Experts::gate, ops::Experts::up, ops::Experts::down})
        declare_biased(model, weights, part);
    return model.node(op, {input, routes}, weights.all);
}

void build_gpt_oss(Builder& model) {
    Settings& settings = model.settings;
    AttentionForm form(model, RopePairs::halves);
    form.has_sinks = true;
    const ops::Experts experts(
        routing_of(settings, {.normalized = true}),
        {Gating::Kind::clamped_silu, static_cast<float>(settings.number("swiglu_limit", 7))});
    if (experts.routing.count == 0) throw settings.refusal("the number of experts is missing");
    model.decoder([&](ValueId stream) {
        form.window =
            is_windowed(settings, model.layer, 2) ? settings.integer("attention.sliding_window") : 0;
        stream = model.add(stream, attention(model, model.norm(stream, attention_norm), form));
        return model.add(stream, biased_experts(model, model.norm(stream, post_attention_norm), experts));
    });
}

void read_gpt_oss_config(Settings& settings) {
    if (std::abs(settings.config().number("swiglu_alpha", Gating::clamped_slope) - Gating::clamped_slope) >
        1e-6)
        throw settings.refusal("a 'swiglu_alpha' other than {} is not supported", Gating::clamped_slope);
}

}  // namespace

std::vector<Family> gpt_oss_families() {
    constexpr const char* defaults = R"({"head_dim": 64, "sliding_window": 128, "attention_bias": true,
        "rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "rope_theta": 150000, "rope_parameters": {
        "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false}})";
    return {{"gpt-oss", {"gpt_oss"}, build_gpt_oss, defaults, read_gpt_oss_config}};
}

}  // namespace inspan
