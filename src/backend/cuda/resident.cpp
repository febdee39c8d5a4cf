#include "backend/cuda/resident.h"

#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#include "backend/slices.h"
#include "formats/quant.h"

namespace inspan::cuda {
namespace {

// Pinned memory through which weights pass. The device copies from it while the host fills the rest.
class Staging {
public:
    Staging(const Stream& stream, Bytes total) : stream_(stream), least_(std::min(total, 32 * mebibyte)) {}

    void send(void* target, Bytes bytes, const std::function<void(uint8_t*)>& fill) {
        if (used_ + bytes > memory_.size()) {
            stream_.wait();
            used_ = 0;
            if (bytes > memory_.size()) memory_ = {Memory::Kind::pinned, std::max(bytes, least_), "loading"};
        }
        fill(memory_.at(used_));
        stream_.copy(target, memory_.at(used_), bytes);
        used_ += bytes;
    }

    void finish() const { stream_.wait(); }

private:
    const Stream& stream_;
    const Bytes least_;
    Memory memory_;
    Bytes used_ = 0;
};

void repack_block(const BlockLayout& layout, const std::byte* block, int64_t row, uint8_t* blocks) {
    const std::byte* chunks = layout.rest_first ? block + layout.rest() : block;
    const std::byte* rest = layout.rest_first ? block : block + layout.chunks() * chunk_bytes;
    for (int i = 0; i < layout.chunks(); ++i)
        std::memcpy(blocks + (i * panel_rows + row) * chunk_bytes, chunks + i * chunk_bytes, chunk_bytes);
    for (int offset = 0; offset < layout.rest(); offset += 4) {
        const int size = layout.piece_bytes(offset);
        std::memcpy(blocks + (layout.chunks() * chunk_bytes + offset) * panel_rows + row * size,
                    rest + offset, size);
    }
}

}  // namespace

void repack(ggml_type type, const std::byte* rows, int64_t count, int64_t columns, uint8_t* panels) {
    std::vector<std::byte> converted;
    if (const auto held = static_cast<ggml_type>(held_type(type)); held != type) {
        std::vector<float> values(count * columns);
        decode_rows(type, rows, values);
        converted.resize(count * ggml_row_size(held, columns));
        encode_rows(held, values, columns, converted.data());
        rows = converted.data();
        type = held;
    }
    const BlockLayout layout = layout_of(held_type(type));
    const auto row_bytes = static_cast<Bytes>(ggml_row_size(type, columns));
    if (count % panel_rows != 0) std::memset(panels, 0, layout.matrix_bytes(count, columns));
    for (int64_t row = 0; row < count; ++row) {
        uint8_t* blocks = panels + row / panel_rows * layout.panel_bytes(columns);
        for (Bytes offset = 0; offset < row_bytes;
             offset += layout.bytes, blocks += panel_rows * layout.bytes) {
            const std::byte* block = rows + row * row_bytes + offset;
            if (offset + layout.bytes <= row_bytes) {
                repack_block(layout, block, row % panel_rows, blocks);
                continue;
            }
            // Only rows of floats can end within a block.
            std::array<std::byte, layout_of(WeightType::F32).bytes> last{};
            std::copy_n(block, row_bytes - offset, last.begin());
            repack_block(layout, last.data(), row % panel_rows, blocks);
        }
    }
}

Resident::Resident(const Assignment& own_assignment, const Gpu& own_gpu)
    : assignment(own_assignment),
      gpu(own_gpu),
      sizes(buffer_sizes(assignment.model.spec().config, assignment.program)),
      rope_magnitude(rotation_of(assignment.model.spec().config).magnitude),
      offsets_{0} {
    const RankProgram& program = assignment.program;
    const ModelSpec& spec = assignment.model.spec();
    for (const Slice& slice : program.slices)
        offsets_.push_back(offsets_.back() + held_bytes(slice, spec.tensors[slice.tensor].is_vector()));
    weights_ = {Memory::Kind::device, offsets_.back(), "the weights"};
    pool_ = {Memory::Kind::device, program.kv_bytes(), "the KV cache"};
    for (size_t i = own_buffers; i < buffer_count; ++i)
        buffers_[i] = {Memory::Kind::device, sizes[i], "activations"};
    wide_products_.emplace(gpu, buffer(Buffer::widened), buffer(Buffer::cublas_workspace));
    // A sequence's extent is unbroken, so all share one table, and each starts at its own page.
    std::vector<int> pages(program.cache_cells / page_cells);
    std::iota(pages.begin(), pages.end(), 0);
    upload(gpu.stream(), buffer(Buffer::page_table).at(), std::as_bytes(std::span(pages)));
    const std::vector<uint64_t> frequencies = rope_frequencies(spec.config);
    upload(gpu.stream(), buffer(Buffer::frequencies).at(), std::as_bytes(std::span(frequencies)));
    load_weights();
}

void Resident::load_weights() {
    Staging staging(gpu.stream(), weights_.size());
    for (size_t index = 0; const Slice& slice : assignment.program.slices) {
        uint8_t* const start = weights_.at(offsets_[index++]);
        if (assignment.model.spec().tensors[slice.tensor].is_vector()) {
            staging.send(start, slice.bytes, [&](uint8_t* bytes) {
                std::memcpy(bytes, read_vector(assignment, slice).data(), slice.bytes);
            });
            continue;
        }
        const BlockLayout layout = layout_of(held_type(slice.type));
        read_matrices(assignment, slice, [&](int64_t matrix, Range rows, const std::byte* data) {
            staging.send(
                start + matrix * matrix_bytes(slice) + layout.matrix_bytes(rows.begin, slice.inputs()),
                layout.matrix_bytes(rows.size(), slice.inputs()),
                [&](uint8_t* panels) { repack(slice.type, data, rows.size(), slice.inputs(), panels); });
        });
    }
    staging.finish();
}

Matrix Resident::matrix(int64_t slice) const {
    const Slice& own = assignment.program.slices[slice];
    return {.data = weights_.at(offsets_[slice]),
            .bytes = matrix_bytes(own),
            .rows = static_cast<int>(own.outputs()),
            .type = held_type(own.type)};
}

Cache Resident::cache(int64_t layer) const {
    const RankProgram& program = assignment.program;
    const Bytes plane = program.kv_heads * page_cells * program.cell_bytes();
    uint8_t* keys = pool_.at(layer * program.cache_planes * plane);
    return {keys,
            program.cache_planes == 2 ? keys + plane : nullptr,
            page_bytes(),
            buffer(Buffer::page_table).at<int>(),
            static_cast<int>(program.head_size),
            program.capacity.cache_type != GGML_TYPE_F16};
}

void Resident::copy_cells(const CellCopy& copy) const {
    const Bytes cell = page_bytes() / page_cells;
    gpu.stream().copy(pool_.at(copy.to * cell), pool_.at(copy.from * cell), copy.cells * cell);
}

std::vector<uint64_t> rope_frequencies(const ModelConfig& config) {
    std::vector<uint64_t> frequencies;
    for (const float divisor : rotation_of(config).divisors) {
        const double exponent = -2.0 * static_cast<double>(frequencies.size()) / config.rotated_size();
        const double turns = std::pow(config.rope.base, exponent) / divisor / (2 * std::numbers::pi);
        frequencies.push_back(static_cast<uint64_t>(std::ldexp(turns - std::floor(turns), 64)));
    }
    return frequencies;
}

void upload(const Stream& stream, void* target, std::span<const std::byte> bytes) {
    Staging staging(stream, 0);
    staging.send(target, std::ssize(bytes),
                 [&](uint8_t* pinned) { std::memcpy(pinned, bytes.data(), bytes.size()); });
    staging.finish();
}

}  // namespace inspan::cuda
