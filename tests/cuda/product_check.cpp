#include "product_check.h"

#include <gtest/gtest.h>

#include <map>
#include <numeric>

#include "backend/cuda/resident.h"
#include "formats/quant.h"

namespace inspan::cuda::test {
namespace {

// The reference takes the inputs as they were rounded, so only the weights' rounding is left.
constexpr Limit vector_limit{"products of a few rows", 3e-12};
constexpr Limit batch_limit{"products with weights as halves", 2e-6};
constexpr Limit half_sums_limit{"products summed in halves", 3e-5};
constexpr Limit converted_limit{"products with weights held as Q8_0", 2e-4};

// Quantising takes long, so matrices draw their blocks from these. Runs of 16 values differ in size and in
// centre, so that a block's scales and offsets differ too.
const std::vector<std::byte>& blocks_of(ggml_type type, float factor) {
    static std::map<std::pair<ggml_type, float>, std::vector<std::byte>> made;
    std::vector<std::byte>& blocks = made[{type, factor}];
    if (!blocks.empty()) return blocks;
    Random random(type);
    Floats values;
    while (values.size() < 8192) {
        const Floats run = random.floats(16, random.floats(1, 0.04F, 0.05F)[0], random.floats(1, 0.02F)[0]);
        for (const float value : run) values.push_back(factor * value);
    }
    blocks.resize(ggml_row_size(type, std::ssize(values)));
    encode_rows(type, values, std::ssize(values), blocks.data());
    return blocks;
}

std::vector<std::byte> random_weights(ggml_type type, float factor, int64_t values, Random& random) {
    const std::vector<std::byte>& blocks = blocks_of(type, factor);
    const auto size = static_cast<int64_t>(ggml_type_size(type));
    std::vector<std::byte> weights(ggml_row_size(type, values));
    for (int64_t offset = 0; offset < std::ssize(weights); offset += size)
        std::copy_n(&blocks[size * random.below(std::ssize(blocks) / size)], size, &weights[offset]);
    return weights;
}

}  // namespace

ProductCheck::ProductCheck(const Gpu& gpu, const ProductShape& shape, Random& random)
    : gpu_(gpu), shape_(shape), arrays_(gpu) {
    product_.rows = arrays_.count(shape.rows);
    product_.visits_per_input = shape.input_per_visit ? 1 : shape.active;
    add_input(random);
    add_uses(random);
    for (const MatrixShape& matrix : shape.matrices) add_matrix(matrix, random);
    if (shape.gated_lead) {
        product_.gating = shape.gating;
        product_.lead = *shape.gated_lead;
        product_.gated = arrays_.activations(outputs(), product_.lead + shape.matrices[0].rows);
    }
    launch();
}

void ProductCheck::add_input(Random& random) {
    const int per_token = shape_.heads * shape_.active / product_.visits_per_input;
    Floats values = random.floats(grid_rows() * per_token * shape_.columns, shape_.spread);
    values[0] = shape_.first_input;
    all_forms_ = arrays_.activations(grid_rows() * per_token, shape_.columns);
    gpu_.prepare(
        {arrays_.put(values), nullptr, product_.rows, all_forms_, per_token, shape_.columns, shape_.columns},
        grid_rows());
    product_.input = all_forms_;
    if (grid_rows() > most_vector_rows) {
        product_.input = {.halves = all_forms_.halves, .stride = all_forms_.stride};
    } else {
        product_.input.halves = nullptr;
    }
}

void ProductCheck::add_uses(Random& random) {
    if (shape_.experts == 0) {
        for (int row = 0; row < shape_.rows * shape_.heads; ++row)
            uses_.push_back({row, row, row % shape_.heads});
        return;
    }
    const int active = shape_.active;
    const Floats table = random.routes(grid_rows(), active, shape_.experts);
    product_.routes = {arrays_.put(table), active, shape_.held};
    for (int visit = 0; visit < shape_.rows * active; ++visit) {
        const int expert = static_cast<int>(table[visit / active * 2 * active + visit % active]);
        if (expert >= shape_.held.begin && expert < shape_.held.end)
            uses_.push_back({visit, visit / product_.visits_per_input, expert - shape_.held.begin});
    }
}

void ProductCheck::add_matrix(const MatrixShape& matrix, Random& random) {
    const auto [type, rows] = matrix;
    const int columns = shape_.columns;
    const int count = shape_.experts > 0 ? shape_.held.end - shape_.held.begin : shape_.heads;
    const BlockLayout layout = layout_of(held_type(type));
    const Bytes bytes = layout.matrix_bytes(rows, columns);
    std::vector<uint8_t> panels(count * bytes, poison);
    Table weights(count, Floats(rows * columns));
    for (int i = 0; i < count; ++i) {
        const std::vector<std::byte> encoded =
            random_weights(type, shape_.weight_factor, rows * columns, random);
        decode_rows(type, encoded.data(), weights[i]);
        repack(type, encoded.data(), rows, columns, &panels[i * bytes]);
    }
    const int bias_stride = shape_.experts > 0 ? rows : 0;
    const Floats bias = random.floats(shape_.bias ? (count - 1) * bias_stride + rows : 0);
    const Floats scales =
        random.floats(shape_.scales ? count : 0, 0.5F / shape_.weight_factor, 1 / shape_.weight_factor);
    product_.matrices[expected_.size()] = {
        arrays_.put(panels), bytes,       arrays_.put(bias),  arrays_.poisoned(outputs() * rows), rows,
        held_type(type),     bias_stride, arrays_.put(scales)};

    const Floats inputs = grid_rows() > most_vector_rows ? values_of_halves(arrays_, all_forms_)
                          : layout.is_float()            ? arrays_.get(all_forms_.floats)
                                                         : values_of_bytes(arrays_, all_forms_);
    Table& expected = expected_.emplace_back(outputs());
    for (const Use& use : uses_) {
        const float* input = &inputs[use.input * all_forms_.stride];
        for (int row = 0; row < rows; ++row) {
            double sum = std::inner_product(input, input + columns, &weights[use.matrix][row * columns], 0.0,
                                            std::plus(), std::multiplies<double>());
            if (shape_.scales) sum *= scales[use.matrix];
            if (shape_.bias) sum += bias[use.matrix * bias_stride + row];
            expected[use.output].push_back(static_cast<float>(sum));
        }
    }
}

void ProductCheck::launch() {
    if (shape_.slab_panels > 0) {
        const Bytes panel_bytes = 2 * panel_rows * (all_forms_.stride + shape_.rows);
        const Memory slab(Memory::Kind::device, shape_.slab_panels * panel_bytes, "a test");
        const Memory workspace(Memory::Kind::device, cublas_workspace_bytes, "a test");
        const WideProducts wide(gpu_, slab, workspace);
        ASSERT_TRUE(wide.takes(least_cublas_rows)) << "cuBLAS is not installed";
        sums_in_halves_ = wide.sums_in_halves(product_.matrices[0].type);
        wide.multiply(product_.matrices[0], product_.input, shape_.rows);
        return gpu_.stream().wait();
    }
    if (shape_.experts > 0 && grid_rows() > most_vector_rows) {
        const int64_t jobs = most_jobs(outputs(), shape_.held.end - shape_.held.begin);
        const GroupVisits grouping{product_.routes, product_.rows, arrays_.poisoned<Job>(jobs),
                                   arrays_.poisoned<int>(outputs()), static_cast<int>(jobs)};
        gpu_.group_visits(grouping);
        product_.jobs = grouping.jobs;
        product_.visits = grouping.visits;
    }
    gpu_.multiply(product_, grid_rows(), shape_.heads);
}

Limit ProductCheck::limit(ggml_type type) const {
    if (static_cast<ggml_type>(held_type(type)) != type) return converted_limit;
    if (sums_in_halves_) return half_sums_limit;
    return grid_rows() > most_vector_rows ? batch_limit : vector_limit;
}

void ProductCheck::expect_right() const {
    for (size_t i = 0; i < expected_.size(); ++i) {
        const Matrix& matrix = product_.matrices[i];
        expect_rows(arrays_.get(matrix.output), matrix.rows, shape_.gated_lead ? Table() : expected_[i],
                    limit(shape_.matrices[i].type));
    }
    if (!shape_.gated_lead) return;
    Table gated = expected_[0];
    for (size_t row = 0; row < gated.size(); ++row)
        std::ranges::transform(gated[row], expected_[1][row], gated[row].begin(),
                               std::bind_front(gated_value, shape_.gating));
    expect_activations(arrays_, product_.gated, gated, limit(shape_.matrices[0].type), product_.lead);
}

Floats ProductCheck::first_row() const {
    Table forms{arrays_.get(product_.matrices[0].output)};
    if (shape_.gated_lead) {
        forms = {arrays_.get(product_.gated.floats), values_of_halves(arrays_, product_.gated),
                 values_of_bytes(arrays_, product_.gated)};
    }
    Floats row;
    for (const Floats& form : forms)
        std::copy_n(form.begin() + product_.lead, shape_.matrices[0].rows, std::back_inserter(row));
    return row;
}

void check_product(const Gpu& gpu, const ProductShape& shape, Random& random) {
    std::string matrices;
    for (const auto& [type, rows] : shape.matrices)
        matrices += fmt::format("{} {}, ", ggml_type_name(type), rows);
    SCOPED_TRACE(fmt::format("on {}: {}{} columns, {} + {} rows, lead {}", gpu.info().model, matrices,
                             shape.columns, shape.rows, shape.spare_rows, shape.gated_lead.value_or(-1)));
    ProductCheck(gpu, shape, random).expect_right();
}

}  // namespace inspan::cuda::test
