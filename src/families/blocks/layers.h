// How most families put the blocks together.
#pragma once

#include "families/blocks/attention.h"
#include "families/blocks/feed_forward.h"

namespace inspan {

inline const Names attention_norm{"attn_norm", "input_layernorm"};
// GGUF calls the second norm by one name in older families, and by another in newer ones.
inline const Names mlp_norm{"ffn_norm", "post_attention_layernorm"};
inline const Names post_attention_norm{"post_attention_norm", "post_attention_layernorm"};
inline const Names pre_feed_norm{"ffn_norm", "pre_feedforward_layernorm"};  // Gemma's

// Each block takes the normed stream, and its result × `scale` is added to the stream.
ValueId usual_layer(Builder& model, ValueId stream, const std::function<ValueId(ValueId)>& mix_tokens,
                    const MixtureForm& mixture, const Names& second_norm = mlp_norm, float scale = 1);

// A whole model of such layers, with the same attention in each.
void usual_decoder(Builder& model, const AttentionForm& form, const MixtureForm& mixture,
                   const Names& second_norm = mlp_norm, float scale = 1);

// Gemma's, in which each block's result is normed too. `feed` takes the stream as it is.
ValueId doubly_normed_layer(Builder& model, ValueId stream, const AttentionForm& form,
                            const std::function<ValueId(ValueId)>& feed);

}  // namespace inspan
