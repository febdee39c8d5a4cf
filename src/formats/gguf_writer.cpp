#include "formats/gguf_writer.h"

#include <ggml-cpp.h>
#include <gguf.h>

#include <deque>
#include <future>

#include "base/cache.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "formats/gguf_spec.h"

namespace inspan {
namespace {

// Sets the keys that start with the architecture's name.
struct ConfigKeys {
    gguf_context* gguf;
    std::string prefix;

    void count(const char* key, int64_t value) const {
        gguf_set_val_u32(gguf, (prefix + key).c_str(), value);
    }
    void number(const char* key, double value) const {
        gguf_set_val_f32(gguf, (prefix + key).c_str(), value);
    }
    void flag(const char* key, bool value) const { gguf_set_val_bool(gguf, (prefix + key).c_str(), value); }
    void text(const char* key, const char* value) const {
        gguf_set_val_str(gguf, (prefix + key).c_str(), value);
    }
};

void set_rope(const ConfigKeys& keys, const RopeConfig& rope) {
    keys.number("rope.freq_base", rope.base);
    if (rope.factor != 1 || rope.yarn) {
        keys.text("rope.scaling.type", rope.yarn ? "yarn" : "linear");
        keys.number("rope.scaling.factor", rope.factor);
    }
    if (!rope.yarn) return;
    keys.count("rope.scaling.original_context_length", rope.original_context);
    keys.number("rope.scaling.yarn_beta_fast", rope.beta_fast);
    keys.number("rope.scaling.yarn_beta_slow", rope.beta_slow);
    keys.number("rope.scaling.attn_factor", rope.attention_factor);
    if (rope.score_growth != 0) keys.number("rope.scaling.yarn_log_multiplier", rope.score_growth);
}

void set_experts(const ConfigKeys& keys, const ExpertConfig& experts) {
    keys.count("expert_count", experts.count);
    keys.count("expert_used_count", experts.active);
    keys.count("expert_feed_forward_length", experts.channels);
    keys.count("expert_shared_count", experts.shared);
    keys.count("leading_dense_block_count", experts.dense_layers);
    keys.count("expert_gating_func", experts.sigmoid ? 2 : 1);
    keys.flag("expert_weights_norm", experts.normalized);
    keys.number("expert_weights_scale", experts.scale);
    if (!experts.is_grouped()) return;
    keys.count("expert_group_count", experts.groups);
    keys.count("expert_group_used_count", experts.active_groups);
}

// Files with joined expansions describe the heads as expanded; the others, as the cache holds them.
void set_heads(const ConfigKeys& keys, const ModelConfig& config) {
    const LatentConfig& latent = config.latent;
    const int64_t expanded_key = latent.plain_size + latent.rope_size;
    keys.count("attention.head_count", config.heads);
    keys.count("attention.head_count_kv", latent.joined ? config.heads : config.kv_heads);
    keys.count("attention.key_length", latent.joined ? expanded_key : config.head_size);
    keys.count("attention.value_length", latent.joined ? latent.value_size : config.attended_size());
    keys.count("rope.dimension_count", config.rotated_size());
    if (!config.is_latent()) return;
    keys.count("attention.kv_lora_rank", latent.kv_rank);
    keys.count("attention.q_lora_rank", latent.query_rank);
    if (latent.joined) return;
    keys.count("attention.key_length_mla", expanded_key);
    keys.count("attention.value_length_mla", latent.value_size);
}

void set_config(gguf_context* gguf, const ModelConfig& config) {
    const ConfigKeys keys{gguf, config.architecture->name + "."};
    gguf_set_val_str(gguf, "general.architecture", config.architecture->name.c_str());
    gguf_set_val_str(gguf, "general.name", config.name.c_str());
    gguf_set_val_u32(gguf, "general.quantization_version", GGML_QNT_VERSION);
    keys.count("block_count", config.layers);
    keys.count("embedding_length", config.width);
    keys.count("feed_forward_length", config.channels);
    keys.count("context_length", config.context);
    keys.count("vocab_size", config.vocabulary);
    keys.number("attention.layer_norm_rms_epsilon", config.norm_epsilon);
    set_heads(keys, config);
    set_rope(keys, config.rope);
    if (config.experts.count > 0) set_experts(keys, config.experts);
}

void set_strings(gguf_context* gguf, const char* key, const std::vector<std::string>& strings) {
    std::vector<const char*> pointers(strings.size());
    std::ranges::transform(strings, pointers.begin(), &std::string::c_str);
    gguf_set_arr_str(gguf, key, pointers.data(), pointers.size());
}

void set_vocabulary(gguf_context* gguf, const Vocabulary& vocabulary) {
    gguf_set_val_str(gguf, "tokenizer.ggml.model", vocabulary.model.c_str());
    if (vocabulary.tokens.empty()) return;
    gguf_set_val_str(gguf, "tokenizer.ggml.pre", vocabulary.splitter.c_str());
    set_strings(gguf, "tokenizer.ggml.tokens", vocabulary.tokens);
    gguf_set_arr_data(gguf, "tokenizer.ggml.token_type", GGUF_TYPE_INT32, vocabulary.kinds.data(),
                      vocabulary.kinds.size());
    if (vocabulary.model == "llama") {
        gguf_set_arr_data(gguf, "tokenizer.ggml.scores", GGUF_TYPE_FLOAT32, vocabulary.scores.data(),
                          vocabulary.scores.size());
    } else {
        set_strings(gguf, "tokenizer.ggml.merges", vocabulary.merges);
    }
    for (const auto& [kind, id] : vocabulary.special_ids) {
        gguf_set_val_u32(gguf, ("tokenizer.ggml." + kind + "_token_id").c_str(), id);
    }
    gguf_set_val_bool(gguf, "tokenizer.ggml.add_bos_token", vocabulary.add_bos);
    gguf_set_val_bool(gguf, "tokenizer.ggml.add_space_prefix", vocabulary.add_space_prefix);
    if (!vocabulary.chat_template.empty()) {
        gguf_set_val_str(gguf, "tokenizer.chat_template", vocabulary.chat_template.c_str());
    }
}

std::vector<std::byte> header_bytes(const ModelSpec& spec, const Vocabulary& vocabulary) {
    const gguf_context_ptr gguf(gguf_init_empty());
    set_config(gguf.get(), spec.config);
    set_vocabulary(gguf.get(), vocabulary);
    const ggml_context_ptr shapes(
        ggml_init({(spec.tensors.size() + 1) * ggml_tensor_overhead(), nullptr, true}));
    const auto declare = [&](const TensorSpec& tensor) {
        ggml_tensor* shape =
            ggml_new_tensor(shapes.get(), tensor.type, GGML_MAX_DIMS, gguf_shape(tensor).data());
        gguf_add_tensor(gguf.get(), ggml_set_name(shape, tensor.name.c_str()));
    };
    for (const TensorSpec& tensor : spec.tensors) declare(tensor);
    if (const auto& divisors = spec.config.rope.divisors; !divisors.empty())
        declare({.name = rope_divisors_name, .role = Role::norm, .columns = std::ssize(divisors)});
    std::vector<std::byte> bytes(gguf_get_meta_size(gguf.get()));
    gguf_get_meta_data(gguf.get(), bytes.data());
    return bytes;
}

std::vector<std::byte> padding_after(Bytes size) {
    return std::vector<std::byte>(round_up(size, GGUF_DEFAULT_ALIGNMENT) - size);
}

}  // namespace

void write_gguf(const Path& path, const ModelSpec& spec, const Vocabulary& vocabulary,
                const RowSource& source) {
    constexpr int64_t chunk_values = 1 << 19;
    const size_t in_flight = std::clamp(std::thread::hardware_concurrency(), 1U, 16U) + 1;
    require_room(path, spec.bytes());
    AtomicFile file(path);
    file.write(header_bytes(spec, vocabulary));
    Progress progress("writing " + path.filename().string(), spec.bytes());
    Bytes written = 0;
    std::deque<std::future<std::vector<std::byte>>> chunks;
    const auto write_until = [&](size_t left) {
        for (; chunks.size() > left; chunks.pop_front()) {
            check_interrupt();
            const std::vector<std::byte> bytes = chunks.front().get();
            file.write(bytes);
            progress.update(written += std::ssize(bytes));
        }
    };
    for (TensorId id = 0; id < std::ssize(spec.tensors); ++id) {
        const TensorSpec& tensor = spec.tensors[id];
        const int64_t step = divide_up(chunk_values, tensor.columns);
        const int64_t all_rows = tensor.matrices() * tensor.rows;
        for (Range rows; rows.end < all_rows;) {
            rows = {rows.end, std::min(rows.end + step, round_up(rows.end + 1, tensor.rows))};
            chunks.push_back(std::async(std::launch::async, [&source, &tensor, id, rows, all_rows] {
                const size_t padding = rows.end == all_rows ? padding_after(tensor.bytes()).size() : 0;
                std::vector<std::byte> bytes(rows.size() * tensor.row_bytes() + padding);
                source(id, rows, bytes.data());
                return bytes;
            }));
            write_until(in_flight);
        }
    }
    write_until(0);
    const auto divisors = std::as_bytes(std::span(spec.config.rope.divisors));
    file.write(divisors);
    file.write(padding_after(std::ssize(divisors)));
    file.commit();
}

}  // namespace inspan
