// A matrix that a checkpoint stores as codes and scales, read as values or as ggml's blocks.
#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include "base/range.h"
#include "formats/safetensors.h"

namespace inspan {

// A weight is (the value of its code - its block's zero point) × its block's scale × `scale`.
struct QuantizedMatrix {
    enum class Code { integer, e2m1, e4m3 };
    enum class Layout {
        rows,  // [outputs, inputs], with the low bits first
        gptq,  // [inputs, outputs], with a word holding consecutive inputs
        awq,   // [inputs, outputs], with a word holding the outputs 0, 2, 4, 6, 1, 3, 5, 7
    };

    const Safetensors::Entry* codes = nullptr;
    const Safetensors::Entry* scales = nullptr;
    const Safetensors::Entry* zeros = nullptr;   // without them, integers count from the middle code
    const Safetensors::Entry* groups = nullptr;  // each input's block, if act-order has scattered them
    std::vector<int64_t> shape;                  // [.., outputs, inputs]
    Code code = Code::integer;
    Layout layout = Layout::rows;
    int bits = 4;
    int64_t block_rows = 1;
    int64_t block_columns = 1;
    bool is_symmetric = true;
    bool zeros_are_lower = false;
    float scale = 1;

    int64_t outputs() const { return shape[shape.size() - 2]; }
    int64_t inputs() const { return shape.back(); }
    int64_t blocks_in_row() const { return divide_up(inputs(), block_columns); }
    // The ggml type that can hold these very codes.
    std::optional<ggml_type> type_of_codes() const;
};

// Rows are counted through all axes but the last. Neither result includes the matrix's `scale`. Safe from
// several threads.
class QuantizedReader {
public:
    explicit QuantizedReader(const Safetensors& files) : files_(files) {}

    void read_values(const QuantizedMatrix& matrix, Range rows, std::span<float> values) const;
    void read_blocks(const QuantizedMatrix& matrix, Range rows, std::byte* blocks) const;

private:
    // One code for each weight, and a scale and a zero point for each block of each row.
    struct Rows {
        std::vector<uint8_t> codes;
        std::vector<float> scales;
        std::vector<uint8_t> zeros;
    };
    // A row of a transposed matrix is spread over all its bytes, so the latest are kept whole.
    struct Transposed {
        const Safetensors::Entry* key;
        std::vector<uint32_t> codes, zeros;
        std::vector<float> scales;
    };

    Rows unpack(const QuantizedMatrix& matrix, Range rows) const;
    void unpack_rows(const QuantizedMatrix& matrix, Range rows, Rows& result) const;
    void unpack_transposed(const QuantizedMatrix& matrix, Range rows, Rows& result) const;
    std::shared_ptr<const Transposed> load(const QuantizedMatrix& matrix) const;

    const Safetensors& files_;
    mutable std::mutex mutex_;
    mutable std::deque<std::shared_ptr<const Transposed>> latest_;
};

}  // namespace inspan
