#include "formats/gguf_header.h"

#include <gguf.h>

#include <bit>

#include "base/error.h"
#include "base/range.h"

namespace inspan {
namespace {

// Real models stay far below each of these.
constexpr Bytes most_header_bytes = 256 * mebibyte;
constexpr int64_t most_keys = 4096;
constexpr int64_t most_tensors = 32768;
constexpr int64_t most_items = 1 << 23;
constexpr int64_t most_kept_items = 1024;  // one for each layer
constexpr Bytes most_key_bytes = 1024;

// ggml's own reader aborts on some damage, and allocates what a count asks for. This one checks first, and
// so also vouches for the file before libllama opens it.
class HeaderReader {
public:
    HeaderReader(const ByteReader& source, Bytes file_size, const std::string& origin)
        : source_(source), file_size_(file_size), header_{origin, Json::object()} {}

    GgufHeader read() && {
        check_format();
        const int64_t tensors = count("the number of tensors", most_tensors);
        for (int64_t keys = count("the number of keys", most_keys); keys > 0; --keys) read_entry();
        const Bytes alignment = read_alignment();
        Bytes data_size = 0;
        for (int64_t i = 0; i < tensors; ++i) {
            data_size = round_up(data_size, alignment);
            data_size += read_tensor(data_size);
            if (data_size > gibibyte << 30) throw damaged("its tensors are absurdly large");
        }
        const Bytes data_start = round_up(position_, alignment);
        if (tensors > 0 && data_start + data_size > file_size_) {
            throw bad_input("{} is truncated: it has {} bytes, and its tensors need {}; download it again",
                            header_.origin, file_size_, data_start + data_size);
        }
        for (auto& [name, tensor] : header_.tensors) tensor.offset += data_start;
        return std::move(header_);
    }

private:
    Error damaged(std::string_view problem) const {
        return bad_input("{} is damaged: {:.200}", header_.origin, problem);
    }

    void skip(Bytes size) {
        position_ += size;
        if (position_ > file_size_)
            throw bad_input("{} is truncated inside its header; download it again", header_.origin);
        if (position_ > most_header_bytes)
            throw damaged(fmt::format("its header passes the limit of {}", format_bytes(most_header_bytes)));
    }

    // Blocks double in size, so that a header on the hub takes few requests.
    std::string_view take(Bytes size) {
        const Bytes start = position_;
        skip(size);
        if (position_ > block_start_ + std::ssize(block_)) {
            const Bytes usual = std::clamp<Bytes>(2 * std::ssize(block_), 256 * kibibyte, 4 * mebibyte);
            block_ = source_(start, std::min(std::max(size, usual), file_size_ - start));
            block_start_ = start;
            if (std::ssize(block_) < size) throw failure("{} ended before its stated size", header_.origin);
        }
        return std::string_view(block_).substr(start - block_start_, size);
    }

    template <class Number>
    Number number() {
        std::array<char, sizeof(Number)> bytes{};
        take(sizeof(Number)).copy(bytes.data(), bytes.size());
        return std::bit_cast<Number>(bytes);
    }

    int64_t count(std::string_view what, int64_t most) {
        const auto value = number<uint64_t>();
        if (std::cmp_greater(value, most))
            throw damaged(fmt::format("{} is {}, beyond the limit of {}", what, value, most));
        return static_cast<int64_t>(value);
    }

    Bytes text_size() { return count("the length of a text", most_header_bytes); }

    std::string name(Bytes most) {
        std::string text(take(count("the length of a name", most)));
        if (text.empty() || text.find('\0') != std::string::npos)
            throw damaged("a name is empty, or holds a zero byte");
        return text;
    }

    void check_format() {
        const std::string_view start = take(std::min<Bytes>(file_size_, 64));
        if (!start.starts_with(GGUF_MAGIC)) {
            const char* hint = "";
            if (start.empty()) hint = ": it is empty";
            if (start.starts_with("version https://git-lfs"))
                hint = " but a Git LFS pointer; run `git lfs pull`";
            if (start.starts_with("<")) hint = " but a web page; download the file itself";
            if (start.starts_with("{") || header_.origin.ends_with(".safetensors"))
                hint = "; for a checkpoint, give its folder";
            throw bad_input("{} is not a GGUF file{}", header_.origin, hint);
        }
        position_ = std::ssize(std::string_view(GGUF_MAGIC));
        if (const auto version = number<uint32_t>(); version < 2 || version > GGUF_VERSION) {
            throw bad_input("{} has GGUF version {}; inspan reads versions 2 to {}, in little-endian order",
                            header_.origin, version, GGUF_VERSION);
        }
    }

    void read_entry() {
        const std::string key = name(most_key_bytes);
        if (header_.metadata.contains(key)) throw damaged("it repeats the key " + key);
        const auto type = number<uint32_t>();
        if (key == GGUF_KEY_GENERAL_ALIGNMENT && type != GGUF_TYPE_UINT32)
            throw damaged(key + " is not an unsigned 32-bit number");
        header_.metadata[key] =
            type == GGUF_TYPE_ARRAY ? read_array(!key.starts_with("tokenizer.")) : value(type);
    }

    Json value(uint32_t type) {
        switch (type) {
            case GGUF_TYPE_UINT8: return number<uint8_t>();
            case GGUF_TYPE_INT8: return number<int8_t>();
            case GGUF_TYPE_UINT16: return number<uint16_t>();
            case GGUF_TYPE_INT16: return number<int16_t>();
            case GGUF_TYPE_UINT32: return number<uint32_t>();
            case GGUF_TYPE_INT32: return number<int32_t>();
            case GGUF_TYPE_UINT64: return number<uint64_t>();
            case GGUF_TYPE_INT64: return number<int64_t>();
            case GGUF_TYPE_FLOAT32: return number<float>();
            case GGUF_TYPE_FLOAT64: return number<double>();
            case GGUF_TYPE_BOOL: return number<uint8_t>() != 0;
            case GGUF_TYPE_STRING: return take(text_size());
            default: throw damaged(fmt::format("a value has the unknown type {}", type));
        }
    }

    Json read_array(bool is_setting) {
        const auto type = number<uint32_t>();
        if (type == GGUF_TYPE_ARRAY || type >= GGUF_TYPE_COUNT)
            throw damaged(fmt::format("an array has items of the unknown type {}", type));
        const int64_t length = count("the length of an array", most_items);
        const bool keeps = is_setting && type != GGUF_TYPE_STRING && length <= most_kept_items;
        Json items = Json::array();
        for (int64_t i = 0; i < length; ++i) {
            if (type == GGUF_TYPE_STRING) {
                skip(text_size());
            } else if (Json item = value(type); keeps) {
                items.push_back(std::move(item));
            }
        }
        return keeps ? items : Json{{"length", length}};
    }

    Bytes read_alignment() const {
        const Bytes alignment = header_.fields().integer(GGUF_KEY_GENERAL_ALIGNMENT, GGUF_DEFAULT_ALIGNMENT);
        if (!std::has_single_bit(static_cast<uint64_t>(alignment)))
            throw damaged(fmt::format("its alignment of {} is not a power of two", alignment));
        return alignment;
    }

    // Returns its size. Each tensor must follow the last, so that no file claims more weights than it has.
    Bytes read_tensor(Bytes offset) {
        const std::string title = name(GGML_MAX_NAME - 1);
        const auto fault = [&](const char* problem) {
            return damaged("the tensor " + title + " " + problem);
        };
        std::array<int64_t, GGML_MAX_DIMS> shape{1, 1, 1, 1};
        const auto axes = number<uint32_t>();
        if (axes > shape.size()) throw fault("has too many axes");
        double values = 1;
        for (int64_t& size : std::span(shape).first(axes))
            values *= static_cast<double>(size = count("the size of a tensor", INT32_MAX));
        if (values == 0 || values > 0x1p50) throw fault("is empty, or absurdly large");
        const auto code = number<uint32_t>();
        if (code >= GGML_TYPE_COUNT || ggml_blck_size(static_cast<ggml_type>(code)) == 0)
            throw bad_input("{}: the tensor {} has type {}, which this ggml lacks", header_.origin, title,
                            code);
        const auto type = static_cast<ggml_type>(code);
        if (shape[0] % ggml_blck_size(type) != 0) throw fault("has rows that are not whole blocks");
        if (std::cmp_not_equal(number<uint64_t>(), offset)) throw fault("does not follow the one before");
        const Bytes size = static_cast<Bytes>(ggml_row_size(type, shape[0])) * shape[1] * shape[2] * shape[3];
        if (!header_.tensors.try_emplace(title, type, shape, offset, size).second) throw fault("comes twice");
        return size;
    }

    const ByteReader& source_;
    const Bytes file_size_;
    GgufHeader header_;
    Bytes position_ = 0;
    std::string block_;
    Bytes block_start_ = 0;
};

}  // namespace

GgufHeader read_gguf_header(const ByteReader& source, Bytes file_size, const std::string& origin) {
    return HeaderReader(source, file_size, origin).read();
}

GgufHeader read_gguf_header(const File& file) {
    const auto read = [&](Bytes offset, Bytes size) {
        std::string bytes(size, '\0');
        file.read(offset, std::as_writable_bytes(std::span(bytes)));
        return bytes;
    };
    return read_gguf_header(read, file.size(), file.path().string());
}

}  // namespace inspan
