#include "families/blocks/layers.h"

namespace inspan {

ValueId usual_layer(Builder& model, ValueId stream, const std::function<ValueId(ValueId)>& mix_tokens,
                    const MixtureForm& mixture, const Names& second_norm, float scale) {
    stream = model.add(stream, mix_tokens(model.norm(stream, attention_norm)), scale);
    return model.add(stream, feed_forward(model, model.norm(stream, second_norm), mixture), scale);
}

void usual_decoder(Builder& model, const AttentionForm& form, const MixtureForm& mixture,
                   const Names& second_norm, float scale) {
    const auto attend = [&](ValueId input) { return attention(model, input, form); };
    model.decoder(
        [&](ValueId stream) { return usual_layer(model, stream, attend, mixture, second_norm, scale); });
}

ValueId doubly_normed_layer(Builder& model, ValueId stream, const AttentionForm& form,
                            const std::function<ValueId(ValueId)>& feed) {
    const ValueId attended = attention(model, model.norm(stream, attention_norm), form);
    stream = model.add(stream, model.norm(attended, post_attention_norm));
    return model.add(stream, model.norm(feed(stream), Names{"post_ffw_norm", "post_feedforward_layernorm"}));
}

}  // namespace inspan
