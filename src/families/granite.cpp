// Granite 3: Llama's layers, with a factor on the embeddings, the scores, each block's result and the logits.
#include "families/family.h"

namespace inspan {
namespace {

void build_granite(Builder& model) {
    // In GGUF, 0 says that there is none.
    const auto factor = [&](const char* key, float usual) {
        const double given = model.settings.number(key, 0);
        return given != 0 ? static_cast<float>(given) : usual;
    };
    AttentionForm form(model, RopePairs::adjacent);
    form.scale = factor("attention.scale", form.scale);
    model.embedding_scale = factor("embedding_scale", 1);
    model.logit_scale = 1 / factor("logit_scale", 1);
    usual_decoder(model, form, {}, mlp_norm, factor("residual_scale", 1));
}

}  // namespace

std::vector<Family> granite_families() {
    return {{"granite", {"granite"}, build_granite, R"({"attention_multiplier": 1, "logits_scaling": 1})"}};
}

}  // namespace inspan
