#include "backend/cuda/wide_products.h"

namespace inspan::cuda {

WideProducts::WideProducts(const Gpu& gpu, const Memory& slab, const Memory& workspace)
    : gpu_(gpu),
      slab_(slab),
      cublas_(slab.size() > 0 ? Cublas::open(gpu.stream(), workspace) : std::nullopt) {}

bool WideProducts::sums_in_halves(WeightType type) const {
    return !layout_of(type).is_float() && gpu_.info().model.find("GeForce") != std::string::npos;
}

// Sums in halves lie in the slab too, after the weights.
void WideProducts::multiply(const Matrix& matrix, const Activations& input, int64_t rows) const {
    const auto rows_that_fit = [&](int64_t halves) {
        return static_cast<int>(slab_.size() / (2 * panel_rows * halves)) * panel_rows;
    };
    const bool in_halves = sums_in_halves(matrix.type) && rows_that_fit(input.stride + rows) > 0;
    const int slab_rows = rows_that_fit(input.stride + (in_halves ? rows : 0));
    auto* const weights = slab_.at<uint16_t>();
    uint16_t* const sums = weights + int64_t{slab_rows} * input.stride;
    for (int first = 0; first < matrix.rows; first += slab_rows) {
        const int count = std::min(slab_rows, matrix.rows - first);
        const Bytes start = layout_of(matrix.type).matrix_bytes(first, input.stride);
        gpu_.widen({matrix.data + start, weights, input.stride, matrix.type, matrix.scales},
                   divide_up(count, panel_rows));
        const Cublas::Operands operands{weights, count, input.halves, static_cast<int>(rows), input.stride};
        if (in_halves) {
            cublas_->multiply(operands, sums, slab_rows);
            gpu_.widen_results({sums, matrix.output + first, slab_rows, matrix.rows, count}, rows);
        } else {
            cublas_->multiply(operands, 1 / half_scale, matrix.output + first, matrix.rows);
        }
    }
    if (matrix.bias != nullptr) gpu_.add_bias({matrix.output, matrix.bias, matrix.rows}, rows);
}

}  // namespace inspan::cuda
