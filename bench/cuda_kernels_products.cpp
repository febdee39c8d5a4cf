// Times products: by weight type, by the shape of the matrix, and against cuBLAS.
#include "backend/cuda/wide_products.h"
#include "base/strings.h"
#include "cuda_kernels.h"

namespace inspan::cuda {
namespace {

struct Shape {
    int outputs;
    int columns;
    bool gated = false;  // two matrices in one launch, as a layer's gate and up are
};

// Those of Llama's 8B and 70B layers. Few outputs make few blocks, which may not fill the card.
std::vector<Shape> shapes_for(const Rig& rig) {
    if (rig.small) return {{288, 256}};
    return {{14336, 4096}, {4096, 4096}, {4096, 14336}, {28672, 8192}, {8192, 8192}, {8192, 28672}};
}

// Fills the pool with matrices of one type and shape, and multiplies by them.
class ProductTimer {
public:
    ProductTimer(const Rig& rig, WeightType type, Shape shape, int most_rows)
        : rig_(rig),
          type_(type),
          shape_(shape),
          floats_(rig.holding(random_rows(GGML_TYPE_F32, most_rows, shape.columns))),
          input_(Memory::Kind::device, Bytes{6} * most_rows * shape.columns, "the benchmark"),
          output_(Memory::Kind::device, Bytes{4} * most_rows * shape.outputs, "the benchmark"),
          gated_(Memory::Kind::device, Bytes{6} * most_rows * shape.outputs, "the benchmark") {
        rig.fill_pool(type, shape.columns);
    }

    Bytes bytes() const { return (shape_.gated ? 2 : 1) * matrix_bytes(); }
    std::string name() const {
        return fmt::format("{} {}x{}{}", upper(ggml_type_name(file_type())), shape_.outputs, shape_.columns,
                           shape_.gated ? ", gate and up" : "");
    }

    // With `wide`, through cuBLAS.
    double seconds(int rows, const WideProducts* wide = nullptr) const {
        const Memory count = rig_.holding(std::array{rows});
        Forms forms;
        forms.add(type_);
        Product product{.matrices = {{nullptr, 0, nullptr, output_.at<float>(), shape_.outputs, type_}},
                        .input = lay_out_activations(input_, forms, rows, 1, shape_.columns),
                        .rows = count.at<int>(),
                        .visits_per_input = 1};
        if (shape_.gated) {
            product.matrices[1] = product.matrices[0];
            product.gated = lay_out_activations(gated_, forms, rows, 1, shape_.outputs);
        }
        rig_.gpu.prepare(
            {floats_.at<float>(), nullptr, product.rows, product.input, 1, shape_.columns, shape_.columns},
            rows);
        const bool captured = wide == nullptr && rows <= most_captured_rows;
        return rig_.seconds(captured ? Rig::Launches::captured : Rig::Launches::direct, bytes(),
                            [&](const uint8_t* weights) {
                                product.matrices[0].data = weights;
                                if (shape_.gated) product.matrices[1].data = weights + matrix_bytes();
                                wide != nullptr ? wide->multiply(product.matrices[0], product.input, rows)
                                                : rig_.gpu.multiply(product, rows);
                            });
    }

private:
    ggml_type file_type() const { return static_cast<ggml_type>(type_); }
    Bytes matrix_bytes() const { return layout_of(type_).matrix_bytes(shape_.outputs, shape_.columns); }

    const Rig& rig_;
    const WeightType type_;
    const Shape shape_;
    const Memory floats_, input_, output_, gated_;
};

Table table_by_rows(const std::vector<int>& row_counts) {
    Table table{{"weights"}};
    for (const int rows : row_counts) table[0].push_back(counted(rows, "row"));
    return table;
}

}  // namespace

void time_products(const Rig& rig) {
    const std::vector<int> row_counts{1, 2, 4, 8, 32};
    Table table = table_by_rows(row_counts);
    const auto add = [&](WeightType type, Shape shape) {
        const ProductTimer timer(rig, type, shape, row_counts.back());
        table.push_back({timer.name()});
        for (const int rows : row_counts)
            table.back().push_back(rig.rate(timer.bytes(), timer.seconds(rows)));
    };
    const std::vector<Shape> shapes = shapes_for(rig);
#define INSPAN_ADD_TYPE(name, number) add(WeightType::name, shapes.front());
    INSPAN_WEIGHT_TYPES(INSPAN_ADD_TYPE)
#undef INSPAN_ADD_TYPE
    for (const WeightType type : {WeightType::Q4_K, WeightType::Q6_K}) {
        for (const Shape shape : std::span(shapes).subspan(1)) add(type, shape);
    }
    for (const Shape shape : shapes) {
        if (shape.outputs > shape.columns) add(WeightType::Q4_K, {shape.outputs, shape.columns, true});
    }
    show("Products: GB/s of weights, and their share of the bandwidth", table);
}

void time_cublas(const Rig& rig) {
    const Memory slab(Memory::Kind::device, slab_bytes, "the benchmark");
    const Memory workspace(Memory::Kind::device, cublas_workspace_bytes, "the benchmark");
    const WideProducts wide(rig.gpu, slab, workspace);
    const bool has_cublas = wide.takes(least_cublas_rows);
    const auto row_counts = rig.small ? std::vector{64, 128} : std::vector{64, 96, 128, 192, 256, 384, 512};
    Table table = table_by_rows(row_counts);
    table[0].emplace_back("cuBLAS wins from");
    for (const WeightType type : {WeightType::Q4_K, WeightType::Q6_K, WeightType::F16}) {
        for (const Shape shape : shapes_for(rig)) {
            const ProductTimer timer(rig, type, shape, row_counts.back());
            table.push_back({timer.name()});
            int crossover = 0;
            for (const int rows : row_counts) {
                const double teraflops = 2e-12 * rows * shape.outputs * shape.columns;
                const double own = teraflops / timer.seconds(rows);
                const double other = has_cublas ? teraflops / timer.seconds(rows, &wide) : 0;
                crossover = other <= own ? 0 : crossover > 0 ? crossover : rows;
                table.back().push_back(format_figure(own) + " / " +
                                       (has_cublas ? format_figure(other) : "-"));
            }
            table.back().push_back(crossover > 0 ? std::to_string(crossover)
                                   : has_cublas  ? "never"
                                                 : "not found");
        }
    }
    show(fmt::format("Batches: TFLOP/s of our kernel / of widening and cuBLAS; least_cublas_rows is {}",
                     least_cublas_rows),
         table);
}

}  // namespace inspan::cuda
