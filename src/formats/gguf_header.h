// The header of one GGUF file: its metadata, and where its tensors lie.
#pragma once

#include <ggml.h>

#include <array>
#include <functional>
#include <map>
#include <string>

#include "base/json.h"

namespace inspan {

struct StoredTensor {
    ggml_type type;
    std::array<int64_t, GGML_MAX_DIMS> shape;  // fastest-moving axis first
    Bytes offset;                              // from the start of the file
    Bytes size;
};

struct GgufHeader {
    std::string origin;
    // Scalars and text by their GGUF keys. So are short lists of numbers. Any other array, which can be a
    // whole vocabulary, is {"length": n}.
    Json metadata;
    std::map<std::string, StoredTensor> tensors;

    Fields fields() const { return {metadata, origin}; }
};

using ByteReader = std::function<std::string(Bytes offset, Bytes size)>;

// Throws unless the bytes are a GGUF file whose tensors all lie within `file_size`.
GgufHeader read_gguf_header(const ByteReader& source, Bytes file_size, const std::string& origin);
GgufHeader read_gguf_header(const File& file);

}  // namespace inspan
