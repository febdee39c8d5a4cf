// Qwen2, Qwen2.5 and Qwen3, dense and with experts.
#include "families/family.h"

namespace inspan {
namespace {

void build_qwen2(Builder& model) {
    AttentionForm form(model, RopePairs::halves);
    form.biases = true;
    form.output_bias = false;
    usual_decoder(model, form, {});
}

void build_qwen3(Builder& model) {
    AttentionForm form(model, RopePairs::halves);
    form.norms = AttentionForm::Norms::of_each_head;
    usual_decoder(model, form, {routing_of(model.settings, {.normalized = true})});
}

void read_qwen_config(Settings& settings) {
    keep_within_window(settings, false);
}

}  // namespace

std::vector<Family> qwen_families() {
    return {{"qwen2", {"qwen2"}, build_qwen2, "{}", read_qwen_config},
            {"qwen3", {"qwen3"}, build_qwen3, "{}", read_qwen_config},
            {"qwen3moe", {"qwen3_moe"}, build_qwen3, R"({"norm_topk_prob": false})", read_qwen_config}};
}

}  // namespace inspan
