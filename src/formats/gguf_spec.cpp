#include "formats/gguf_spec.h"

#include "base/error.h"
#include "base/strings.h"
#include "formats/quant.h"

namespace inspan {
namespace {

using TensorsByName = std::map<std::string, StoredTensor>;

TensorsByName join_parts(std::span<const GgufHeader> parts) {
    TensorsByName tensors;
    for (int64_t i = 0; i < std::ssize(parts); ++i) {
        const Fields fields = parts[i].fields();
        const int64_t count = std::max<int64_t>(fields.integer("split.count", 1), 1);
        const int64_t number = fields.integer("split.no", 0);
        if (count != std::ssize(parts) || number != i) {
            throw bad_input(
                "{0} is part {1} of {2}, but its name does not say so; keep all parts in one folder, "
                "named like NAME-{1:05}-of-{2:05}.gguf",
                fields.origin(), number + 1, count);
        }
        for (const auto& entry : parts[i].tensors) {
            if (!tensors.insert(entry).second) {
                throw bad_input("{} repeats the tensor {} of an earlier part", fields.origin(), entry.first);
            }
        }
    }
    return tensors;
}

RopeConfig read_rope(const Fields& fields, const std::string& prefix, int64_t context) {
    RopeConfig rope;
    rope.base = fields.number(prefix + "freq_base", rope.base);
    const std::string kind = fields.text(prefix + "scaling.type", "linear");
    if (kind != "none" && kind != "linear" && kind != "yarn") {
        throw bad_input("{}: RoPE scaling '{}' is not supported; linear and yarn are", fields.origin(), kind);
    }
    const double factor = fields.number(prefix + "scaling.factor", fields.number(prefix + "scale_linear", 0));
    if (kind != "none" && factor != 0) rope.factor = factor;
    rope.yarn = kind == "yarn";
    rope.original_context = fields.integer(prefix + "scaling.original_context_length", context);
    rope.beta_fast = fields.number(prefix + "scaling.yarn_beta_fast", rope.beta_fast);
    rope.beta_slow = fields.number(prefix + "scaling.yarn_beta_slow", rope.beta_slow);
    rope.attention_factor = fields.number(prefix + "scaling.attn_factor", 1);
    return rope;
}

const StoredTensor& required(const TensorsByName& tensors, const std::string& name, std::string_view origin) {
    const auto found = tensors.find(name);
    if (found == tensors.end()) throw bad_input("{}: the tensor {} is missing", origin, name);
    return found->second;
}

void read_experts(const Fields& fields, const TensorsByName& tensors, ModelConfig& config) {
    const std::string prefix = config.architecture->name + ".";
    const auto integer = [&](const char* key, int64_t fallback = 0) {
        return fields.integer(prefix + key, fallback);
    };
    ExpertConfig& experts = config.experts;
    experts.count = integer("expert_count");
    if (experts.count == 0) return;
    experts.active = integer("expert_used_count");
    experts.channels = integer("expert_feed_forward_length", config.channels);
    experts.shared = integer("expert_shared_count");
    experts.dense_layers = integer("leading_dense_block_count");
    const auto has = [&](const char* name) {
        return tensors.contains(fmt::format("blk.{}.{}", experts.dense_layers, name));
    };
    if (has("ffn_gate.0.weight") || has("ffn_gate_up_exps.weight")) {
        throw bad_input("{} keeps {}, which inspan does not read; use another GGUF file, or the checkpoint",
                        fields.origin(),
                        has("ffn_gate.0.weight")
                            ? "each expert in tensors of its own, as early Mixtral files did"
                            : "the experts' gate and up weights in one tensor");
    }
    experts.router_bias = has("exp_probs_b.bias");
    // Early files of GLM-4.7-Flash, known by its vocabulary, do not say that it uses the sigmoid.
    const int64_t gating = integer("expert_gating_func", config.vocabulary == 154880 ? 2 : 1);
    if (gating < 0 || gating > 2)
        throw bad_input("{}: the experts' gating function {} is not supported", fields.origin(), gating);
    experts.sigmoid = gating == 2;
    experts.normalized =
        fields.flag(prefix + "expert_weights_norm", config.architecture->name != "deepseek2");
    if (const double scale = fields.number(prefix + "expert_weights_scale", 0); scale != 0)
        experts.scale = static_cast<float>(scale);
    if (integer("expert_group_count") <= 1) return;
    experts.groups = integer("expert_group_count");
    experts.active_groups = integer("expert_group_used_count");
}

void read_latent(const Fields& fields, const TensorsByName& tensors, ModelConfig& config) {
    const std::string prefix = config.architecture->name + ".";
    const auto integer = [&](const char* key, int64_t fallback = 0) {
        return fields.integer(prefix + key, fallback);
    };
    if (integer("attention.kv_lora_rank") == 0) return;
    if (fields.number(prefix + "attention.temperature_scale", 0) != 0)
        throw bad_input("{}: scaling attention by position is not supported", fields.origin());
    if (config.rope.yarn)
        config.rope.score_growth = fields.number(prefix + "rope.scaling.yarn_log_multiplier", 0);
    const int64_t rope_size = std::clamp<int64_t>(integer("rope.dimension_count"), 0, 1024);
    const int64_t key_size = std::max<int64_t>(integer("attention.key_length_mla", config.head_size), 0);
    config.latent = {integer("attention.kv_lora_rank"),
                     integer("attention.q_lora_rank"),
                     key_size - rope_size,
                     rope_size,
                     integer("attention.value_length_mla", integer("attention.value_length")),
                     !tensors.contains("blk.0.attn_k_b.weight")};
    config.kv_heads = 1;
    config.head_size = std::clamp<int64_t>(config.latent.kv_rank, 0, 1024) + rope_size;
}

// Layers after the last, which draft further tokens. The model's own logits do not pass through them.
int64_t drafting_layers(const Fields& fields, const std::string& prefix) {
    return std::clamp<int64_t>(fields.integer(prefix + "nextn_predict_layers", 0), 0, 64);
}

void drop_needless(TensorsByName& unused, const Fields& fields, const ModelConfig& config) {
    for (int64_t i = 0; i < drafting_layers(fields, config.architecture->name + "."); ++i) {
        const std::string prefix = fmt::format("blk.{}.", config.layers + i);
        std::erase_if(unused, [&](const auto& entry) { return entry.first.starts_with(prefix); });
    }
    // Some files have the expansions both split and joined.
    for (int64_t layer = 0; config.is_latent() && layer < config.layers; ++layer)
        unused.erase(fmt::format("blk.{}.attn_kv_b.weight", layer));
}

ModelConfig read_config(const Fields& fields, const TensorsByName& tensors) {
    ModelConfig config;
    // The name is printed in tables and in the comments of scripts, so it must stay on one line.
    config.name = fields.text("general.name", Path(fields.origin()).stem().string()).substr(0, 200);
    std::ranges::replace_if(config.name, [](unsigned char c) { return c < ' '; }, ' ');
    config.architecture = &architecture_named(fields.text("general.architecture"), fields.origin());
    const std::string prefix = config.architecture->name + ".";
    config.layers = fields.integer(prefix + "block_count") - drafting_layers(fields, prefix);
    config.width = fields.integer(prefix + "embedding_length");
    config.heads = fields.integer(prefix + "attention.head_count");
    config.kv_heads = fields.integer(prefix + "attention.head_count_kv", config.heads);
    config.head_size =
        fields.integer(prefix + "attention.key_length", config.width / std::max<int64_t>(config.heads, 1));
    config.channels = fields.integer(prefix + "feed_forward_length");
    config.vocabulary = required(tensors, "token_embd.weight", fields.origin()).shape[1];
    config.context = fields.integer(prefix + "context_length");
    config.norm_epsilon = static_cast<float>(fields.number(prefix + "attention.layer_norm_rms_epsilon"));
    config.rope = read_rope(fields, prefix + "rope.", config.context);
    config.tied = !tensors.contains("output.weight");
    config.qkv_bias = tensors.contains("blk.0.attn_q.bias");
    config.output_bias = tensors.contains("blk.0.attn_output.bias");
    config.mlp_bias = tensors.contains("blk.0.ffn_down.bias");
    read_experts(fields, tensors, config);
    read_latent(fields, tensors, config);
    if (!config.is_latent() &&
        fields.integer(prefix + "rope.dimension_count", config.head_size) != config.head_size) {
        throw bad_input("{}: rotating only a part of each head is not supported", fields.origin());
    }
    validate(config, fields.origin());
    return config;
}

// Removes the tensor from `unused`, and returns its type.
ggml_type claim(TensorsByName& unused, const TensorSpec& tensor, std::string_view origin) {
    const StoredTensor stored = required(unused, tensor.name, origin);
    if (stored.shape != gguf_shape(tensor)) {
        throw bad_input("{}: the tensor {} is {}, but the metadata calls for {}", origin, tensor.name,
                        fmt::join(stored.shape, "×"), fmt::join(gguf_shape(tensor), "×"));
    }
    if (!is_weight_type(stored.type)) {
        throw bad_input("{}: the tensor {} has the type {}, which holds no weights", origin, tensor.name,
                        ggml_type_name(stored.type));
    }
    unused.erase(tensor.name);
    return stored.type;
}

}  // namespace

std::array<int64_t, GGML_MAX_DIMS> gguf_shape(const TensorSpec& tensor) {
    if (tensor.heads > 0) return {tensor.columns, tensor.rows / tensor.heads, tensor.heads, 1};
    return {tensor.columns, tensor.rows, tensor.matrices(), 1};
}

std::vector<std::string> gguf_part_names(const std::string& name) {
    constexpr size_t suffix_size = std::string_view("-00001-of-00003.gguf").size();
    if (name.size() < suffix_size) return {name};
    const std::string stem = name.substr(0, name.size() - suffix_size);
    const int64_t count = parse_integer(name.substr(name.size() - 10, 5)).value_or(0);
    if (count > most_model_parts && name.ends_with(fmt::format("-of-{:05}.gguf", count)))
        throw bad_input("{} is one of {} parts, beyond the limit of {}", name, count, most_model_parts);
    std::vector<std::string> names;
    for (int64_t i = 1; i <= std::min(count, most_model_parts); ++i)
        names.push_back(fmt::format("{}-{:05}-of-{:05}.gguf", stem, i, count));
    return std::ranges::count(names, name) > 0 ? names : std::vector{name};
}

ModelSpec spec_from_gguf(std::span<const GgufHeader> parts) {
    const std::string& origin = parts.front().origin;
    TensorsByName unused = join_parts(parts);
    ModelSpec spec = describe(read_config(parts.front().fields(), unused));
    for (TensorSpec& tensor : spec.tensors) tensor.type = claim(unused, tensor, origin);
    if (unused.contains(rope_divisors_name)) {
        claim(unused,
              {.name = rope_divisors_name, .role = Role::norm, .columns = spec.config.rotated_size() / 2},
              origin);
    }
    drop_needless(unused, parts.front().fields(), spec.config);
    if (!unused.empty()) {
        throw bad_input(
            "{} has the tensor {}, which inspan's {} architecture does not use; ignoring it would "
            "give wrong results",
            origin, unused.begin()->first, spec.config.architecture->name);
    }
    return spec;
}

}  // namespace inspan
