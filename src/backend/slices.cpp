#include "backend/slices.h"

#include "formats/quant.h"

namespace inspan {
namespace {

void read_plain(const Assignment& assignment, const Slice& slice, int64_t matrix, const RowSink& take) {
    const int64_t step =
        round_up(mebibyte / assignment.model.spec().tensors[slice.tensor].row_bytes() + 1, 32);
    const int64_t start = slice.stored_rows(matrix).begin;
    std::vector<std::byte> buffer(std::min(step, slice.outputs()) *
                                  ggml_row_size(slice.type, slice.inputs()));
    for (int64_t first = 0; first < slice.outputs(); first += step) {
        const Range rows{first, std::min(first + step, slice.outputs())};
        assignment.model.read(slice.tensor, {start + rows.begin, start + rows.end}, slice.columns,
                              buffer.data());
        take(matrix, rows, buffer.data());
    }
}

// Only the matrices of single heads are transposed, and those are small.
void read_transposed(const Assignment& assignment, const Slice& slice, int64_t matrix, const RowSink& take) {
    const ggml_type stored_type = assignment.model.spec().tensors[slice.tensor].type;
    std::vector<float> stored(slice.outputs() * slice.inputs());
    std::vector<float> transposed(stored.size());
    std::vector<std::byte> bytes(stored.size() * sizeof(float));
    assignment.model.read(slice.tensor, slice.stored_rows(matrix), slice.columns, bytes.data());
    decode_rows(stored_type, bytes.data(), stored);
    for (int64_t output = 0; output < slice.outputs(); ++output) {
        for (int64_t input = 0; input < slice.inputs(); ++input)
            transposed[output * slice.inputs() + input] = stored[input * slice.outputs() + output];
    }
    encode_rows(slice.type, transposed, slice.inputs(), bytes.data());
    take(matrix, {0, slice.outputs()}, bytes.data());
}

}  // namespace

void read_matrices(const Assignment& assignment, const Slice& slice, const RowSink& take) {
    const RowSink counted = [&](int64_t matrix, Range rows, const std::byte* data) {
        take(matrix, rows, data);
        assignment.heartbeat.loaded += rows.size() * Bytes(ggml_row_size(slice.type, slice.inputs()));
        ++assignment.heartbeat.beats;
    };
    for (int64_t matrix = 0; matrix < slice.matrices; ++matrix)
        (slice.transposed ? read_transposed : read_plain)(assignment, slice, matrix, counted);
}

std::vector<float> read_vector(const Assignment& assignment, const Slice& slice) {
    std::vector<float> whole(assignment.model.spec().tensors[slice.tensor].columns);
    assignment.model.read_floats(slice.tensor, 0, whole);
    assignment.heartbeat.loaded += slice.bytes;
    return {whole.begin() + slice.columns.begin, whole.begin() + slice.columns.end};
}

}  // namespace inspan
