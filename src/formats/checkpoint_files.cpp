#include "formats/checkpoint_files.h"

#include "base/error.h"
#include "base/range.h"

namespace inspan {
namespace {

bool is_outside_text_model(std::string_view name) {
    const auto has = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
    return name.starts_with("mtp.") ||
           std::ranges::any_of(std::array{".mtp.", "visual.", "vision_", "vision.", "audio_", "embed_vision",
                                          "embed_audio", "multi_modal_projector"},
                               has);
}

std::string text_model_name(std::string name) {
    constexpr std::string_view wrapper = "language_model.";
    if (const size_t at = name.find(wrapper); at != std::string::npos) name.erase(at, wrapper.size());
    return name;
}

std::array<int64_t, 2> fp8_block_of(const Fields& config) {
    const Json sizes = config.object("quantization_config").list("weight_block_size");
    if (sizes.empty()) return {};
    const auto is_size = [](const Json& size) {
        return size.is_number_unsigned() && size > 0 && size <= 1 << 20;
    };
    if (sizes.size() != 2 || !std::ranges::all_of(sizes, is_size))
        throw bad_input("{}: 'weight_block_size' must be two positive whole numbers", config.origin());
    return {sizes[0], sizes[1]};
}

}  // namespace

CheckpointFiles::CheckpointFiles(const Path& folder, const Fields& config)
    : files_(folder), fp8_block_(fp8_block_of(config)) {
    for (const auto& [stored, entry] : files_.entries()) {
        if (is_outside_text_model(stored) || stored.ends_with("_scale_inv")) continue;
        Tensor tensor{entry.shape, entry.type};
        if (entry.is_fp8()) {
            const auto scales = files_.entries().find(stored + "_scale_inv");
            if (fp8_block_[0] == 0 || entry.shape.size() != 2 || scales == files_.entries().end() ||
                scales->second.shape != std::vector{divide_up(entry.shape[0], fp8_block_[0]),
                                                    divide_up(entry.shape[1], fp8_block_[1])}) {
                throw bad_input(
                    "{}: the tensor {} is FP8, but lacks a scale for each 'weight_block_size' of config.json",
                    folder.string(), stored);
            }
            tensor.type =
                entry.shape[1] % ggml_blck_size(GGML_TYPE_Q8_0) == 0 ? GGML_TYPE_Q8_0 : GGML_TYPE_F16;
        }
        tensors_[text_model_name(stored)] = tensor;
        stored_names_[text_model_name(stored)] = stored;
    }
}

void CheckpointFiles::read(const std::string& name, int64_t first, std::span<float> values) const {
    const std::string& stored = stored_names_.at(name);
    const Safetensors::Entry& entry = files_.entries().at(stored);
    files_.read(entry, first, values);
    if (!entry.is_fp8()) return;
    const int64_t columns = entry.shape.back();
    const auto [block_rows, block_columns] = fp8_block_;
    std::vector<float> scales(divide_up(columns, block_columns));
    for (int64_t row = first / columns; !values.empty(); ++row, values = values.subspan(columns)) {
        files_.read(files_.entries().at(stored + "_scale_inv"), row / block_rows * std::ssize(scales),
                    scales);
        for (int64_t i = 0; i < columns; ++i) values[i] *= scales[i / block_columns];
    }
}

void CheckpointFiles::read_blocks(const std::string& name, int64_t /*first_row*/, int64_t /*rows*/,
                                  std::byte* /*blocks*/) const {
    throw failure("the tensor {} has no codes to keep", name);
}

}  // namespace inspan
