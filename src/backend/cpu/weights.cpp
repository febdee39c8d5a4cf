#include "backend/cpu/weights.h"

#include "backend/slices.h"

namespace inspan {
namespace {

Bytes packed_bytes(const Assignment& assignment, const Slice& slice) {
    if (assignment.model.spec().tensors[slice.tensor].is_vector()) return 0;
    return slice.matrices *
           round_up(kernels::Matrix{slice.type, slice.outputs(), slice.inputs()}.bytes(), 64);
}

Bytes packed_bytes(const Assignment& assignment) {
    Bytes total = 0;
    for (const Slice& slice : assignment.program.slices) total += packed_bytes(assignment, slice);
    return total;
}

}  // namespace

CpuWeights::CpuWeights(const Assignment& assignment) : pages_(packed_bytes(assignment), Pages::Size::huge) {
    for (const Slice& slice : assignment.program.slices) {
        const int64_t index = std::ssize(vectors_);
        first_matrices_.push_back(
            {slice.type, slice.outputs(), slice.inputs(), pages_.take(packed_bytes(assignment, slice))});
        vectors_.emplace_back();
        if (assignment.model.spec().tensors[slice.tensor].is_vector()) {
            vectors_.back() = read_vector(assignment, slice);
            continue;
        }
        read_matrices(assignment, slice, [&](int64_t each, Range rows, const std::byte* data) {
            kernels::pack_rows(matrix(index, each), rows, data);
        });
    }
}

}  // namespace inspan
