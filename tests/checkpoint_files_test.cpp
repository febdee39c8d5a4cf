// Quantised matrices against what their makers' own code reads from them (reference/record_quantized.py).
#include "formats/checkpoint_files.h"

#include <random>

#include "formats/checkpoint.h"
#include "formats/model_file.h"
#include "support/models.h"

namespace inspan::test {
namespace {

const Path quantized = Path(REFERENCE_FOLDER) / "quantized";
const std::string matrix_name = "model.layer.weight";

class RecordedMatrix : public testing::TestWithParam<std::string> {};

TEST_P(RecordedMatrix, ReadsAsItsQuantiserReadsIt) {
    const Json config = read_json(quantized / GetParam() / "config.json");
    const CheckpointFiles files(quantized / GetParam(), Fields(config, "config.json"));
    ASSERT_EQ(files.tensors().size(), 2);
    const CheckpointFiles::Tensor& tensor = files.tensors().at(matrix_name);
    ASSERT_EQ(tensor.shape, files.tensors().at("decoded").shape);
    EXPECT_EQ(ggml_type_name(tensor.type), config["becomes"].get<std::string>());
    ASSERT_EQ(tensor.has_codes, config["has_codes"].get<bool>());

    const int64_t columns = tensor.shape.back();
    const int64_t rows = tensor.shape.size() == 3 ? tensor.shape[0] * tensor.shape[1] : tensor.shape[0];
    // compressed-tensors decodes FP4 in BF16, which its scales for NVFP4 do not fit.
    const double rounding = GetParam() == "nvfp4" ? 1.0 / 256 : 1e-6;
    for (const Range part : {Range{0, 1}, Range{1, 11}, Range{11, rows}}) {
        std::vector<float> expected(part.size() * columns);
        std::vector<float> values(expected.size());
        files.read("decoded", part.begin * columns, expected);
        files.read(matrix_name, part.begin * columns, values);
        for (size_t i = 0; i < values.size(); ++i)
            ASSERT_NEAR(values[i] * tensor.scale, expected[i], rounding * std::abs(expected[i])) << i;
        if (!tensor.has_codes) continue;

        std::vector<std::byte> blocks(part.size() * ggml_row_size(tensor.type, columns));
        std::vector<float> decoded(values.size());
        files.read_blocks(matrix_name, part.begin, part.size(), blocks.data());
        decode_rows(tensor.type, blocks.data(), decoded);
        // Q4_1 holds the product of the scale and the zero point, in F16.
        const double offset_rounding = tensor.type == GGML_TYPE_Q4_1 ? -std::ranges::min(values) / 1024 : 0;
        for (size_t i = 0; i < values.size(); ++i) ASSERT_NEAR(decoded[i], values[i], offset_rounding) << i;
    }
}

INSTANTIATE_TEST_SUITE_P(CheckpointFiles, RecordedMatrix, testing::ValuesIn(names_in(quantized)),
                         [](const auto& each) { return each.param; });

std::string error_reading(const Path& folder, const Json& changes) {
    Json config = read_json(folder / "config.json");
    config["quantization_config"].merge_patch(changes);
    return error_of([&] {
        const CheckpointFiles files(folder, Fields(config, "config.json"));
        std::vector<float> row(files.tensors().at(matrix_name).shape.back());
        files.read(matrix_name, 0, row);
    });
}

TEST(CheckpointFiles, OtherFormatsAreRefusedByName) {
    const std::vector<std::array<const char*, 3>> cases = {
        {"awq", R"({"quant_method": "bitsandbytes"})", "quant_method 'bitsandbytes' cannot be imported"},
        {"awq", R"({"version": "GEMV"})", "version 'GEMV'"},
        {"awq", R"({"quant_method": "gptq"})", "does not fit"},
        {"awq", R"({"quant_method": null})", "names neither AWQ nor GPTQ"},
        {"gptq", R"({"bits": 3})", "3-bit weights"},
        {"gptq", R"({"checkpoint_format": "marlin"})", "'marlin'"},
        {"gptq", R"({"checkpoint_format": "gptq_v2"})", "not those of symmetric weights"},
        {"packed", R"({"format": "marlin-24"})", "'marlin-24'"},
        {"packed", R"({"transform_config": {"config_groups": {}}})", "transform_config"},
        {"packed", R"({"sparsity_config": {"format": "sparse-24-bitmask"}})", "'sparse-24-bitmask'"},
        {"packed", R"({"config_groups": {"group_0": {"weights": {"group_size": 16}}}})",
         "weight_scale is 16×4"},
        {"int8", R"({"quant_method": null})", "layer.weight is I8"},
        {"nvfp4_modelopt", R"({"quant_algo": "W4A8_AWQ"})", "'W4A8_AWQ'"}};
    for (const auto& [name, changes, words] : cases)
        EXPECT_THAT(error_reading(quantized / name, Json::parse(changes)), HasSubstr(words));
}

// A Llama of one layer, with random codes in the form that compressed-tensors packs them.
void write_packed_llama(const Path& folder) {
    Json header;
    std::string data;
    std::mt19937 random(1);
    const auto add = [&](const std::string& name, const std::string& dtype,
                         const std::vector<int64_t>& shape) {
        const size_t start = data.size();
        for (int64_t i = 0; i < shape[0] * (shape.size() > 1 ? shape[1] : 1); ++i) {
            // In F32, these are numbers from 1/16 to 1/8 that F16 can hold.
            const auto word =
                static_cast<uint32_t>(dtype == "I32" ? random() : 0x3D800000 | (random() & 0x7FE000));
            data.append(reinterpret_cast<const char*>(&word), sizeof word);
        }
        header[name] = {{"dtype", dtype}, {"shape", shape}, {"data_offsets", {start, data.size()}}};
    };
    add("model.embed_tokens.weight", "F32", {32, 64});
    for (const std::string norm : {"norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"})
        add("model." + norm + ".weight", "F32", {64});
    for (const std::string matrix :
         {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"}) {
        add("model.layers.0." + matrix + "_proj.weight_packed", "I32", {64, 8});
        add("model.layers.0." + matrix + "_proj.weight_scale", "F32", {64, 2});
    }
    const std::string text = header.dump();
    const uint64_t size = text.size();
    write_text(folder / safetensors_single_name,
               std::string(reinterpret_cast<const char*>(&size), sizeof size) + text + data);
    Json config = Json::parse(R"({"model_type": "llama", "hidden_size": 64, "intermediate_size": 64,
        "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 32, "max_position_embeddings": 64,
        "rms_norm_eps": 1e-5, "tie_word_embeddings": true})");
    config["quantization_config"] = read_json(quantized / "packed/config.json")["quantization_config"];
    write_text(folder / "config.json", config.dump());
}

// Llama's queries and keys also change the order of their rows.
TEST(CheckpointFiles, AnImportKeepsEveryCode) {
    const Folder folder;
    write_packed_llama(folder.path());
    const ModelFile kept(import_checkpoint(folder.path(), "packed", std::nullopt));
    const ModelFile wide(import_checkpoint(folder.path(), "packed", quant_named("F32")));
    int packed = 0;
    for (TensorId id = 0; id < std::ssize(kept.spec().tensors); ++id) {
        const TensorSpec& tensor = kept.spec().tensors[id];
        packed += tensor.type == GGML_TYPE_Q4_0 ? 1 : 0;
        std::vector<float> values(tensor.columns);
        std::vector<float> expected(tensor.columns);
        for (int64_t row = 0; row < tensor.rows; ++row) {
            kept.read_floats(id, row, values);
            wide.read_floats(id, row, expected);
            ASSERT_EQ(values, expected) << tensor.name << ", row " << row;
        }
    }
    EXPECT_EQ(packed, 7);
    std::filesystem::remove(kept.path());
    std::filesystem::remove(wide.path());
}

TEST(CheckpointFiles, DamagedScalesAndGroupsAreRefused) {
    const std::vector<std::array<const char*, 3>> cases = {
        {"awq", "scales", "out of range"},
        {"mxfp4", "weight_scale", "out of range"},
        {"nvfp4", "weight_scale", "out of range"},
        {"nvfp4", "weight_global_scale", "out of range"},
        {"gptq", "g_idx", "names a group that has no scale"}};
    for (const auto& [name, tensor, words] : cases) {
        const Folder folder;
        std::filesystem::copy(quantized / name, folder.path());
        const Safetensors stored(folder.path());
        std::string bytes = read_bytes(folder / safetensors_single_name);
        bytes.replace(stored.find(std::string("model.language_model.layer.") + tensor)->offset, 4, 4, '\xFF');
        write_text(folder / safetensors_single_name, bytes);
        EXPECT_THAT(error_reading(folder.path(), Json::object()), HasSubstr(words)) << name;
    }
}

}  // namespace
}  // namespace inspan::test
