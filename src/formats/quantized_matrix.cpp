#include "formats/quantized_matrix.h"

#include <cmath>
#include <cstring>

#include "base/error.h"

namespace inspan {
namespace {

using WeightCode = QuantizedMatrix::Code;
using CodeLayout = QuantizedMatrix::Layout;

constexpr Bytes most_transposed_bytes = 32 * mebibyte;
// With it, the offset of Q4_1 still fits F16.
constexpr float largest_integer_scale = 4096;

std::array<float, 256> code_values(WeightCode code) {
    if (code == WeightCode::e4m3) return e4m3_values();
    constexpr std::array<float, 8> e2m1 = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    std::array<float, 256> values{};
    for (int i = 0; i < 256; ++i)
        values[i] = code == WeightCode::integer ? static_cast<float>(i)
                    : (i & 8) != 0              ? -e2m1[i & 7]
                                                : e2m1[i & 7];
    return values;
}

uint8_t code_in_word(uint32_t word, int64_t place, int bits) {
    return (word >> (place * bits)) & ((1U << bits) - 1);
}

uint8_t* put_half(float value, uint8_t* out) {
    const ggml_fp16_t half = ggml_fp32_to_fp16(value);
    std::memcpy(out, &half, sizeof half);
    return out + sizeof half;
}

// ggml puts the first half of the codes in the low bits, and the second in the high.
uint8_t* put_nibbles(const uint8_t* codes, int count, uint8_t* out) {
    for (int i = 0; i < count / 2; ++i) *out++ = codes[i] | codes[i + count / 2] << 4;
    return out;
}

}  // namespace

std::optional<ggml_type> QuantizedMatrix::type_of_codes() const {
    if (code == Code::e4m3 || groups != nullptr || inputs() % 32 != 0) return std::nullopt;
    if (code == Code::e2m1 && scales->is_exponent()) return GGML_TYPE_MXFP4;
    if (code == Code::e2m1) return inputs() % 64 == 0 ? std::optional(GGML_TYPE_NVFP4) : std::nullopt;
    if (block_columns % 32 != 0) return std::nullopt;
    if (bits == 4) return is_symmetric ? GGML_TYPE_Q4_0 : GGML_TYPE_Q4_1;
    return is_symmetric ? std::optional(GGML_TYPE_Q8_0) : std::nullopt;
}

void QuantizedReader::unpack_rows(const QuantizedMatrix& matrix, Range rows, Rows& result) const {
    const int64_t row_bytes = matrix.inputs() * matrix.bits / 8;
    result.codes =
        files_.read_stored<uint8_t>(*matrix.codes, rows.begin * row_bytes, rows.size() * row_bytes);
    if (matrix.bits == 4) {
        result.codes.resize(2 * result.codes.size());
        for (int64_t i = std::ssize(result.codes) - 1; i >= 0; --i)
            result.codes[i] = code_in_word(result.codes[i / 2], i % 2, 4);
    } else if (matrix.codes->dtype == "I8") {
        for (uint8_t& code : result.codes) code ^= 0x80;
    }
    const int64_t outputs = matrix.outputs();
    const int64_t blocks = matrix.blocks_in_row();
    const int64_t in_word = 32 / matrix.bits;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
        // Among tensors with `step` rows to one, the row that stands for this one.
        const auto coarse_row = [&](int64_t step) {
            return row / outputs * divide_up(outputs, step) + row % outputs / step;
        };
        const int64_t first = matrix.scales->count() == 1 ? 0 : coarse_row(matrix.block_rows) * blocks;
        const int64_t at = (row - rows.begin) * blocks;
        files_.read(*matrix.scales, first, std::span(result.scales).subspan(at, blocks));
        if (matrix.zeros == nullptr) continue;
        if (matrix.zeros->dtype == "I8") {
            const auto zeros = files_.read_stored<uint8_t>(*matrix.zeros, first, blocks);
            for (int64_t i = 0; i < blocks; ++i) result.zeros[at + i] += zeros[i];
        } else {
            const auto words =
                files_.read_stored<uint32_t>(*matrix.zeros, coarse_row(in_word) * blocks, blocks);
            for (int64_t i = 0; i < blocks; ++i)
                result.zeros[at + i] = code_in_word(words[i], row % outputs % in_word, matrix.bits);
        }
    }
}

std::shared_ptr<const QuantizedReader::Transposed> QuantizedReader::load(
    const QuantizedMatrix& matrix) const {
    const std::lock_guard lock(mutex_);
    Bytes held = 0;
    for (const auto& each : latest_) {
        if (each->key == matrix.codes) return each;
        held += 4 * std::ssize(each->codes);
    }
    for (; held > most_transposed_bytes && latest_.size() > 1; latest_.pop_front())
        held -= 4 * std::ssize(latest_.front()->codes);
    Transposed whole{matrix.codes, files_.read_stored<uint32_t>(*matrix.codes, 0, matrix.codes->count()),
                     files_.read_stored<uint32_t>(*matrix.zeros, 0, matrix.zeros->count()),
                     std::vector<float>(matrix.scales->count())};
    files_.read(*matrix.scales, 0, whole.scales);
    // GPTQModel subtracts the ones from a whole word, so that a zero point of 0 borrows from the next.
    if (matrix.zeros_are_lower) {
        for (uint32_t& word : whole.zeros) word += matrix.bits == 4 ? 0x11111111 : 0x01010101;
    }
    return latest_.emplace_back(std::make_shared<const Transposed>(std::move(whole)));
}

void QuantizedReader::unpack_transposed(const QuantizedMatrix& matrix, Range rows, Rows& result) const {
    const std::shared_ptr<const Transposed> whole = load(matrix);
    const bool is_awq = matrix.layout == CodeLayout::awq;
    const int bits = matrix.bits;
    const int in_word = 32 / bits;
    const int64_t inputs = matrix.inputs();
    const int64_t outputs = matrix.outputs();
    const int64_t words = outputs / in_word;
    const int64_t blocks = matrix.blocks_in_row();
    result.codes.resize(rows.size() * inputs);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t word = row / in_word;
        const int64_t place = is_awq ? row % 8 / 2 + row % 2 * 4 : row % in_word;
        uint8_t* codes = result.codes.data() + (row - rows.begin) * inputs;
        if (is_awq) {
            for (int64_t i = 0; i < inputs; ++i)
                *codes++ = code_in_word(whole->codes[i * words + word], place, bits);
        } else {
            for (int64_t i = 0; i < inputs / in_word; ++i) {
                for (int j = 0; j < in_word; ++j)
                    *codes++ = code_in_word(whole->codes[i * outputs + row], j, bits);
            }
        }
        for (int64_t block = 0; block < blocks; ++block) {
            const int64_t at = (row - rows.begin) * blocks + block;
            result.scales[at] = whole->scales[block * outputs + row];
            result.zeros[at] = code_in_word(whole->zeros[block * words + word], place, bits);
        }
    }
}

QuantizedReader::Rows QuantizedReader::unpack(const QuantizedMatrix& matrix, Range rows) const {
    const bool is_integer = matrix.code == WeightCode::integer;
    const uint8_t middle = is_integer ? 1 << (matrix.bits - 1) : 0;
    const int64_t blocks = rows.size() * matrix.blocks_in_row();
    Rows result{{}, std::vector<float>(blocks), std::vector<uint8_t>(blocks, middle)};
    if (matrix.layout == CodeLayout::rows) {
        unpack_rows(matrix, rows, result);
    } else {
        unpack_transposed(matrix, rows, result);
    }
    const auto is_sound = [&](float scale) {
        return is_integer ? std::abs(scale) <= largest_integer_scale : scale >= 0 && std::isfinite(8 * scale);
    };
    if (!std::ranges::all_of(result.scales, is_sound))
        throw bad_input("{}: the tensor {} holds NaN or a scale out of range", files_.origin(),
                        matrix.scales->name);
    if (matrix.is_symmetric && std::ranges::count(result.zeros, middle) != blocks) {
        throw bad_input(
            "{}: the zero points in {} are not those of symmetric weights, as config.json calls them",
            files_.origin(), matrix.zeros->name);
    }
    return result;
}

void QuantizedReader::read_values(const QuantizedMatrix& matrix, Range rows, std::span<float> values) const {
    const Rows stored = unpack(matrix, rows);
    const std::array<float, 256> value_of = code_values(matrix.code);
    const int64_t inputs = matrix.inputs();
    const int64_t blocks = matrix.blocks_in_row();
    std::vector<uint32_t> block_of(inputs);
    for (int64_t i = 0; i < inputs; ++i) block_of[i] = i / matrix.block_columns;
    if (matrix.groups != nullptr) block_of = files_.read_stored<uint32_t>(*matrix.groups, 0, inputs);
    if (std::ranges::max(block_of) >= blocks)
        throw bad_input("{}: the tensor {} names a group that has no scale", files_.origin(),
                        matrix.groups->name);
    for (int64_t row = 0; row < rows.size(); ++row) {
        for (int64_t i = 0; i < inputs; ++i) {
            const int64_t block = row * blocks + block_of[i];
            values[row * inputs + i] =
                (value_of[stored.codes[row * inputs + i]] - static_cast<float>(stored.zeros[block])) *
                stored.scales[block];
        }
    }
}

void QuantizedReader::read_blocks(const QuantizedMatrix& matrix, Range rows, std::byte* blocks) const {
    const ggml_type type = matrix.type_of_codes().value();
    const Rows stored = unpack(matrix, rows);
    const int64_t in_row = matrix.blocks_in_row();
    std::vector<uint8_t> scale_codes;
    if (matrix.code == WeightCode::e2m1)
        scale_codes = files_.read_stored<uint8_t>(*matrix.scales, rows.begin * in_row, rows.size() * in_row);
    auto* out = reinterpret_cast<uint8_t*>(blocks);
    for (int64_t at = 0; at < std::ssize(stored.codes); at += ggml_blck_size(type)) {
        const uint8_t* codes = stored.codes.data() + at;
        const int64_t block = at / matrix.inputs() * in_row + at % matrix.inputs() / matrix.block_columns;
        if (type == GGML_TYPE_NVFP4) {
            for (int64_t i = 0; i < 4; ++i) *out++ = scale_codes[block + i] & 0x7F;
            for (int64_t i = 0; i < 4; ++i) out = put_nibbles(codes + 16 * i, 16, out);
        } else if (type == GGML_TYPE_MXFP4) {
            *out++ = scale_codes[block];
            out = put_nibbles(codes, 32, out);
        } else if (type == GGML_TYPE_Q8_0) {
            out = put_half(stored.scales[block], out);
            for (int i = 0; i < 32; ++i) *out++ = codes[i] ^ 0x80;
        } else {
            out = put_half(stored.scales[block], out);
            if (type == GGML_TYPE_Q4_1)
                out = put_half(-stored.scales[block] * static_cast<float>(stored.zeros[block]), out);
            out = put_nibbles(codes, 32, out);
        }
    }
}

}  // namespace inspan
