// Runs one product of seeded weights and inputs, and compares it with ggml's dequantised weights in doubles.
#pragma once

#include <ggml.h>

#include <optional>

#include "comparisons.h"

namespace inspan::cuda::test {

#define INSPAN_GGML_TYPE(name, number) static_cast<ggml_type>(number),
constexpr std::array types_with_kernels{INSPAN_WEIGHT_TYPES(INSPAN_GGML_TYPE)};
#undef INSPAN_GGML_TYPE

struct MatrixShape {
    ggml_type type;
    int rows;
};

struct ProductShape {
    std::vector<MatrixShape> matrices;
    int columns;
    int rows;
    int spare_rows = 0;  // of the grid
    bool bias = false;
    std::optional<int> gated_lead;
    int heads = 1;
    int experts = 0;
    int active = 1;
    ExpertRange held{};
    bool input_per_visit = false;
    int slab_panels = 0;  // if not 0, cuBLAS multiplies
    float spread = 1;     // of the inputs
    float first_input = 0.5F;
    bool scales = false;
    float weight_factor = 1;  // which the scales undo
    Gating gating;
};

class ProductCheck {
public:
    ProductCheck(const Gpu& gpu, const ProductShape& shape, Random& random);

    void expect_right() const;
    // What the first row of the input gave, in each form that the next kernel might read.
    Floats first_row() const;

private:
    // One row of the output.
    struct Use {
        int output;
        int input;
        int matrix;
    };

    int grid_rows() const { return shape_.rows + shape_.spare_rows; }
    int outputs() const { return grid_rows() * shape_.heads * shape_.active; }

    void add_input(Random& random);
    void add_uses(Random& random);
    void add_matrix(const MatrixShape& matrix, Random& random);
    void launch();
    Limit limit(ggml_type type) const;

    const Gpu& gpu_;
    const ProductShape shape_;
    Arrays arrays_;
    Product product_{};
    Activations all_forms_{};
    bool sums_in_halves_ = false;
    std::vector<Use> uses_;
    std::vector<Table> expected_;  // for each matrix
};

void check_product(const Gpu& gpu, const ProductShape& shape, Random& random);

}  // namespace inspan::cuda::test
