#include "formats/checkpoint_tensors.h"

#include <set>

#include "base/error.h"

namespace inspan {
namespace {

// Some checkpoints also save a tied head, the rotation table that the config implies, or layers after the
// last that draft further tokens.
bool is_needless(const std::string& name, const Fields& config, int64_t layers) {
    for (int64_t i = 0; i < std::min<int64_t>(config.integer("num_nextn_predict_layers", 0), 64); ++i) {
        if (name.starts_with(fmt::format("model.layers.{}.", layers + i))) return true;
    }
    return name == "lm_head.weight" || name.ends_with("rotary_emb.inv_freq");
}

bool is_expansion(const TensorSpec& tensor) {
    return tensor.role == Role::key_expansion || tensor.role == Role::value_expansion;
}

}  // namespace

CheckpointTensors::CheckpointTensors(const CheckpointFiles& files, const Fields& config,
                                     const ModelSpec& spec)
    : files_(files),
      config_(spec.config),
      pairs_halves_(config_.architecture->rope_pairs == RopePairs::adjacent &&
                    !(config_.is_latent() && config.flag("rope_interleave", true))) {
    std::set<std::string> used;
    for (const TensorSpec& tensor : spec.tensors) {
        for (int64_t expert = 0; expert < tensor.matrices(); ++expert) {
            const Source source = source_of(tensor, expert);
            check(source, files.origin());
            used.insert(source.name);
        }
    }
    for (const auto& [name, entry] : files_.tensors()) {
        if (used.contains(name) || is_needless(name, config, config_.layers)) continue;
        throw bad_input(
            "{} has the tensor {}, which config.json does not account for; ignoring it would give "
            "wrong results",
            files.origin(), name);
    }
}

CheckpointTensors::Source CheckpointTensors::source_of(const TensorSpec& tensor, int64_t expert) const {
    const LatentConfig& latent = config_.latent;
    if (tensor.is_vector()) return {tensor.checkpoint_name, {tensor.columns}};
    if (is_expansion(tensor))
        return {tensor.checkpoint_name,
                {config_.heads * (latent.plain_size + latent.value_size), latent.kv_rank}};
    const std::vector shape{tensor.rows, tensor.columns};
    if (tensor.experts == 0 && tensor.role != Role::router) return {tensor.checkpoint_name, shape};

    const std::string mixtral = fmt::format("model.layers.{}.block_sparse_moe.", tensor.layer);
    if (files_.tensors().contains(mixtral + "gate.weight")) {
        if (tensor.role == Role::router) return {mixtral + "gate.weight", shape};
        const int number = tensor.role == Role::gate ? 1 : tensor.role == Role::down ? 2 : 3;
        return {fmt::format("{}experts.{}.w{}.weight", mixtral, expert, number), shape};
    }
    // transformers 5 can also save a layer's experts as it holds them: stacked, with gate and up joined.
    const std::string stacked = fmt::format("model.layers.{}.mlp.experts.", tensor.layer);
    if (tensor.experts > 0 && files_.tensors().contains(stacked + "gate_up_proj")) {
        if (tensor.role == Role::down)
            return {
                stacked + "down_proj", {tensor.experts, tensor.rows, tensor.columns}, expert * tensor.rows};
        return {stacked + "gate_up_proj",
                {tensor.experts, 2 * tensor.rows, tensor.columns},
                (2 * expert + (tensor.role == Role::up ? 1 : 0)) * tensor.rows};
    }
    return {fmt::format(fmt::runtime(tensor.checkpoint_name), expert), shape};
}

void CheckpointTensors::check(const Source& source, const std::string& origin) const {
    const auto found = files_.tensors().find(source.name);
    if (found == files_.tensors().end()) throw bad_input("{}: the tensor {} is missing", origin, source.name);
    if (found->second.shape != source.shape) {
        throw bad_input("{}: the tensor {} is {}, but config.json calls for {}", origin, source.name,
                        fmt::join(found->second.shape, "×"), fmt::join(source.shape, "×"));
    }
}

ggml_type CheckpointTensors::nearest_type(const TensorSpec& tensor) const {
    if (tensor.is_vector() || tensor.role == Role::router) return GGML_TYPE_F32;
    const CheckpointFiles::Tensor& stored = files_.tensors().at(name_of(tensor, 0));
    return stored.has_codes && (stored.scale != 1 || is_expansion(tensor)) ? GGML_TYPE_F16 : stored.type;
}

void CheckpointTensors::read_rows(const Source& source, int64_t first, std::span<float> values) const {
    files_.read(source.name, (source.first_row + first) * source.shape.back(), values);
    const float scale = files_.tensors().at(source.name).scale;
    for (float& value : values) value *= scale;
}

bool CheckpointTensors::copy_codes(const TensorSpec& tensor, Range rows, std::byte* blocks) const {
    const Source source = source_of(tensor, rows.begin / tensor.rows);
    const CheckpointFiles::Tensor& stored = files_.tensors().at(source.name);
    if (!stored.has_codes || stored.type != tensor.type || stored.scale != 1 || is_expansion(tensor))
        return false;
    for (int64_t i = 0; i < rows.size(); ++i) {
        const int64_t row = (rows.begin + i) % tensor.rows;
        files_.read_blocks(
            source.name,
            source.first_row + (tensor.rotated && pairs_halves_ ? stored_output(tensor, row) : row), 1,
            blocks + i * tensor.row_bytes());
    }
    return true;
}

// The rotated values end each head. The checkpoint has the first of every pair, and then the second.
int64_t CheckpointTensors::stored_output(const TensorSpec& tensor, int64_t index) const {
    const int64_t outputs = tensor.is_vector() ? tensor.columns : tensor.rows;
    const int64_t head = tensor.row_axis == Axis::query_head ? outputs / config_.heads : config_.head_size;
    const int64_t rotated = config_.rotated_size();
    const int64_t within = index % head - (head - rotated);
    return within < 0 ? index : index - within + within / 2 + within % 2 * rotated / 2;
}

void CheckpointTensors::read_halves(const TensorSpec& tensor, const Source& source, Range rows,
                                    std::span<float> values) const {
    if (tensor.is_vector()) {
        std::vector<float> stored(tensor.columns);
        read_rows(source, 0, stored);
        for (int64_t i = 0; i < tensor.columns; ++i) values[i] = stored[stored_output(tensor, i)];
        return;
    }
    for (int64_t i = 0; i < rows.size(); ++i)
        read_rows(source, stored_output(tensor, rows.begin + i),
                  values.subspan(i * tensor.columns, tensor.columns));
}

// For each head, the checkpoint has the rows that give its keys and then those that give its values.
void CheckpointTensors::read_expansion(const TensorSpec& tensor, const Source& source, Range rows,
                                       float* values) const {
    const LatentConfig& latent = config_.latent;
    const int64_t head_rows = tensor.rows / tensor.heads;
    std::vector<float> head((latent.plain_size + latent.value_size) * latent.kv_rank);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t within = row % head_rows;
        if (row == rows.begin || within == 0)
            read_rows(source, row / head_rows * (latent.plain_size + latent.value_size), head);
        for (int64_t column = 0; column < tensor.columns; ++column) {
            *values++ = tensor.role == Role::key_expansion
                            ? head[column * latent.kv_rank + within]
                            : head[(latent.plain_size + within) * latent.kv_rank + column];
        }
    }
}

std::vector<float> CheckpointTensors::read(const TensorSpec& tensor, Range rows) const {
    const Source source = source_of(tensor, rows.begin / tensor.rows);
    std::vector<float> values(rows.size() * tensor.columns);
    if (is_expansion(tensor)) {
        read_expansion(tensor, source, rows, values.data());
    } else if (tensor.rotated && pairs_halves_) {
        read_halves(tensor, source, rows, values);
    } else {
        read_rows(source, rows.begin % tensor.rows, values);
    }
    return values;
}

}  // namespace inspan
