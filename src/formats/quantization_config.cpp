#include "formats/quantization_config.h"

#include "base/error.h"
#include "base/strings.h"

namespace inspan {
namespace {

using ScaleBlock = QuantizationConfig::Block;

constexpr int64_t largest_scale_block = 1 << 20;

Error cannot_import(const Fields& fields, std::string_view what) {
    return bad_input(
        "{}: {:.120} cannot be imported. Those that can are FP8, MXFP4, NVFP4, 4-bit AWQ, and GPTQ and "
        "compressed-tensors in 4 or 8 bits; use one of them, the BF16 checkpoint, or a GGUF file",
        fields.origin(), what);
}

void require_one_of(const Fields& fields, std::string_view key,
                    std::initializer_list<std::string_view> known) {
    const std::string value = fields.text(key, "");
    if (!value.empty() && std::ranges::find(known, lower(value)) == known.end())
        throw cannot_import(fields, fmt::format("weights with the {} '{}'", key, value));
}

ScaleBlock block_in(const Fields& fields, std::string_view key) {
    const Json& sizes = fields.list(key);
    const auto is_size = [](const Json& size) {
        return size.is_number_integer() && size > 0 && size <= largest_scale_block;
    };
    if (sizes.size() != 2 || !std::ranges::all_of(sizes, is_size))
        throw bad_input("{}: '{}' must be two positive whole numbers", fields.origin(), key);
    return {sizes[0], sizes[1]};
}

// A size of -1 is a whole row.
ScaleBlock group_in(const Fields& fields, int64_t fallback) {
    return {1, std::clamp<int64_t>(fields.integer("group_size", fallback), 0, largest_scale_block)};
}

int bits_in(const Fields& fields, std::string_view key, bool may_be_eight) {
    const int64_t bits = fields.integer(key, 4);
    if (bits != 4 && !(may_be_eight && bits == 8))
        throw cannot_import(fields, fmt::format("{}-bit weights", bits));
    return static_cast<int>(bits);
}

void read_config_groups(const Fields& fields, QuantizationConfig& result) {
    if (!fields.value("transform_config").empty())
        throw cannot_import(fields, "weights with a transform_config");
    require_one_of(fields.object("sparsity_config"), "format", {"dense"});
    const auto check_format = [](const Fields& owner) {
        require_one_of(
            owner, "format",
            {"dense", "mixed-precision", "pack-quantized", "int-quantized", "float-quantized",
             "naive-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"});
    };
    check_format(fields);
    const Fields groups = fields.object("config_groups");
    for (const auto& item : fields.value("config_groups").items()) {
        const Fields group = groups.object(item.key());
        check_format(group);
        if (!group.has("weights")) continue;
        const Fields weights = group.object("weights");
        const bool has_blocks = weights.has("block_structure");
        result.schemes.push_back({bits_in(weights, "num_bits", true),
                                  has_blocks ? block_in(weights, "block_structure") : group_in(weights, -1)});
        result.is_symmetric &= weights.flag("symmetric", true);
    }
}

}  // namespace

Fields quantization_fields(const Fields& config) {
    return (config.has("quantization_config") ? config : config.object("text_config"))
        .object("quantization_config");
}

QuantizationConfig read_quantization_config(const Fields& config) {
    const Fields fields = quantization_fields(config);
    require_one_of(fields, "quant_method",
                   {"fp8", "fbgemm_fp8", "mxfp4", "modelopt", "awq", "gptq", "compressed-tensors"});
    QuantizationConfig result{lower(fields.text("quant_method", ""))};
    if (result.method == "awq") {
        require_one_of(fields, "version", {"gemm"});
        require_one_of(fields, "format", {"gemm"});
        require_one_of(fields, "checkpoint_format", {"gemm"});
        result.schemes = {{bits_in(fields, "bits", false), group_in(fields, 128)}};
        result.is_symmetric = false;
    } else if (result.method == "gptq") {
        const char* key = fields.has("checkpoint_format") ? "checkpoint_format" : "format";
        require_one_of(fields, key, {"gptq", "gptq_v2"});
        require_one_of(fields, "pack_dtype", {"int32"});
        if (fields.flag("is_marlin_format", false)) throw cannot_import(fields, "weights in Marlin's format");
        result.schemes = {{bits_in(fields, "bits", true), group_in(fields, 128)}};
        result.is_symmetric = fields.flag("sym", true);
        result.zeros_are_lower = lower(fields.text(key, "")) != "gptq_v2";
    } else if (result.method == "compressed-tensors") {
        read_config_groups(fields, result);
    } else if (result.method == "modelopt") {
        require_one_of(fields, "quant_algo",
                       {"fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4", "mixed_precision"});
    } else if (!fields.list("weight_block_size").empty()) {
        result.schemes = {{8, block_in(fields, "weight_block_size")}};
    }
    return result;
}

}  // namespace inspan
