#include "formats/safetensors.h"

#include <cmath>
#include <set>

#include "base/error.h"
#include "formats/gguf_spec.h"
#include "formats/quant.h"

namespace inspan {
namespace {

ggml_type type_of(const Fields& tensor) {
    const std::string name = tensor.text("dtype");
    if (name == "F32") return GGML_TYPE_F32;
    if (name == "F16") return GGML_TYPE_F16;
    if (name == "BF16") return GGML_TYPE_BF16;
    if (name == "F8_E4M3") return GGML_TYPE_I8;
    throw bad_input("{}: the type {:.20} cannot be imported; use the F16 or BF16 checkpoint, or a GGUF file",
                    tensor.origin(), name);
}

// A sign, four bits of exponent with a bias of 7, and three of mantissa. It has one NaN and no infinity.
std::array<float, 256> fp8_values() {
    std::array<float, 256> values{};
    for (int bits = 0; bits < 128; ++bits) {
        const int exponent = bits >> 3;
        const auto mantissa = static_cast<float>((bits & 7) + (exponent > 0 ? 8 : 0));
        values[bits] = bits == 127 ? NAN : std::ldexp(mantissa, std::max(exponent, 1) - 10);
        values[bits + 128] = -values[bits];
    }
    return values;
}

std::vector<int64_t> read_sizes(const Fields& tensor, std::string_view key) {
    std::vector<int64_t> sizes;
    for (const Json& size : tensor.list(key)) {
        if (sizes.size() == 8 || !size.is_number_unsigned() || size > uint64_t{1} << 50)
            throw bad_input("{}: '{}' is damaged", tensor.origin(), key);
        sizes.push_back(size);
    }
    return sizes;
}

bool is_part_name(std::string_view name) {
    return name.size() <= 200 && name.ends_with(".safetensors") &&
           std::ranges::none_of(name, [](unsigned char c) { return c < ' ' || c == '/'; });
}

}  // namespace

std::vector<std::string> safetensors_part_names(const Fields& index) {
    std::set<std::string> names;
    for (const Json& name : index.value("weight_map")) {
        if (!name.is_string() || !is_part_name(name.get<std::string>())) {
            throw bad_input("{}: {:.80} is not the name of a .safetensors file in the same folder",
                            index.origin(), dump_json(name));
        }
        names.insert(name.get<std::string>());
    }
    if (names.empty()) throw bad_input("{} names no files in 'weight_map'", index.origin());
    if (std::ssize(names) > most_model_parts)
        throw bad_input("{} names {} parts, beyond the limit of {}", index.origin(), names.size(),
                        most_model_parts);
    return {names.begin(), names.end()};
}

Safetensors::Safetensors(const Path& folder) {
    const Path index = folder / safetensors_index_name;
    if (std::filesystem::exists(folder / safetensors_single_name)) {
        add_file(folder / safetensors_single_name);
        return;
    }
    if (!std::filesystem::exists(index)) {
        throw bad_input("{} has neither {} nor {}", folder.string(), safetensors_single_name,
                        safetensors_index_name);
    }
    for (const std::string& name :
         safetensors_part_names(Fields(read_json(index, most_index_bytes), index.string()))) {
        if (!std::filesystem::exists(folder / name)) {
            throw bad_input("{} is missing; {} lists it as a part", (folder / name).string(),
                            safetensors_index_name);
        }
        add_file(folder / name);
    }
}

void Safetensors::add_file(const Path& path) {
    const File& file = files_.emplace_back(File::open(path));
    uint64_t header_size = 0;
    file.read(0, std::as_writable_bytes(std::span(&header_size, 1)));
    if (header_size > 100 * mebibyte) {
        throw bad_input("{} is not a safetensors file; if it came from git, run `git lfs pull`",
                        path.string());
    }
    const Bytes data_start = Bytes(sizeof header_size + header_size);
    if (data_start > file.size()) throw bad_input("{} is truncated inside its header", path.string());
    std::string text(header_size, '\0');
    file.read(sizeof header_size, std::as_writable_bytes(std::span(text)));
    const Json json = parse_json(text, path.string());
    const Fields header(json, path.string());
    Bytes claimed = 0;
    for (const auto& item : json.items()) {
        if (item.key() == "__metadata__") continue;
        const Fields tensor = header.object(item.key());
        Entry entry{type_of(tensor), read_sizes(tensor, "shape"), files_.size() - 1, data_start};
        const std::vector<int64_t> extent = read_sizes(tensor, "data_offsets");
        auto bytes = static_cast<double>(ggml_type_size(entry.type));
        for (const int64_t size : entry.shape) bytes *= static_cast<double>(size);
        if (extent.size() != 2 || static_cast<double>(extent[1] - extent[0]) != bytes) {
            throw bad_input("{}: its shape and its offsets disagree", tensor.origin());
        }
        if (data_start + extent[1] > file.size()) {
            throw bad_input("{} is truncated: it ends before the tensor {}; download it again", path.string(),
                            item.key());
        }
        // Tensors that share their bytes would let a small file import as a huge one.
        claimed += extent[1] - extent[0];
        if (claimed > file.size() - data_start)
            throw bad_input("{} is damaged: its tensors overlap", path.string());
        entry.offset += extent[0];
        entries_[item.key()] = std::move(entry);
    }
}

void Safetensors::read(const Entry& entry, int64_t first, std::span<float> values) const {
    const size_t value_size = ggml_type_size(entry.type);
    std::vector<std::byte> bytes(values.size() * value_size);
    files_[entry.file].read(entry.offset + first * Bytes(value_size), bytes);
    if (!entry.is_fp8()) return decode_rows(entry.type, bytes.data(), values);
    static const std::array<float, 256> table = fp8_values();
    std::ranges::transform(bytes, values.begin(),
                           [](std::byte bits) { return table[static_cast<size_t>(bits)]; });
}

}  // namespace inspan
