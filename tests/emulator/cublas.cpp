// cuBLAS's product of half-precision matrices, as work on a stream.
#include <algorithm>
#include <tuple>

#include "calls.h"
#include "libraries.h"
#include "settings.h"
#include "vectors.h"

namespace inspan::emulator {
namespace {

struct Blas {
    std::shared_ptr<Context> context;
    CUstream stream = nullptr;
};

using BlasHandles = Handles<void*, Blas>;

// c[column][row] = alpha · Σ a[row][i] · b[column][i] + beta · c[column][row]
struct Product {
    size_t rows, columns, depth;
    float alpha, beta;
    const uint16_t *a, *b;
    float* c;
    _Float16* c_in_halves;  // in its place, if the sums are halves too
    size_t a_stride, b_stride, c_stride;
};

// A patch's sums fill twelve of the sixteen vector registers that AVX2 has.
constexpr size_t patch_rows = 2 * vector_size;
constexpr size_t patch_columns = 6;

// A tensor core rounds its sums after each 16 products.
void round_to_halves(Vector (&sums)[patch_columns][2]) {
    for (auto& pair : sums) {
        for (Vector& sum : pair) {
            for (int i = 0; i < vector_size; ++i) sum[i] = static_cast<_Float16>(sum[i]);
        }
    }
}

// `panel` is the patch's rows of a, transposed, and `b` is its columns.
template <bool in_halves>
void multiply_patch(const Product& product, const float* panel, const float* b, size_t row, size_t column) {
    Vector sums[patch_columns][2] = {};
    for (size_t i = 0; i < product.depth; ++i) {
        const Vector upper = load_vector(panel + i * patch_rows);
        const Vector lower = load_vector(panel + i * patch_rows + vector_size);
#pragma GCC unroll 6
        for (size_t j = 0; j < patch_columns; ++j) {
            sums[j][0] += upper * b[j * product.depth + i];
            sums[j][1] += lower * b[j * product.depth + i];
        }
        if (in_halves && i % 16 == 15) round_to_halves(sums);
    }
    float patch[patch_columns][patch_rows];
#pragma GCC unroll 6
    for (size_t j = 0; j < patch_columns; ++j) {
        store_vector(patch[j], product.alpha * sums[j][0]);
        store_vector(patch[j] + vector_size, product.alpha * sums[j][1]);
    }
    for (size_t j = 0; j < std::min(patch_columns, product.columns - column); ++j) {
        auto* const c = std::get<in_halves ? 1 : 0>(std::tie(product.c, product.c_in_halves)) +
                        (column + j) * product.c_stride + row;
        using Value = std::remove_pointer_t<decltype(+c)>;
        // With a beta of 0, c may hold NaNs.
        for (size_t i = 0; i < std::min(patch_rows, product.rows - row); ++i)
            c[i] = static_cast<Value>(product.beta == 0 ? patch[j][i] : patch[j][i] + product.beta * c[i]);
    }
}

void multiply(const Product& product) {
    const size_t depth = product.depth;
    std::vector<float> b((product.columns + patch_columns) * depth), panel(depth * patch_rows), line(depth);
    for (size_t column = 0; column < product.columns; ++column)
        widen(b.data() + column * depth, product.b + column * product.b_stride, depth);
    for (size_t row = 0; row < product.rows; row += patch_rows) {
        for (size_t j = 0; j < std::min(patch_rows, product.rows - row); ++j) {
            widen(line.data(), product.a + (row + j) * product.a_stride, depth);
            for (size_t i = 0; i < depth; ++i) panel[i * patch_rows + j] = line[i];
        }
        for (size_t column = 0; column < product.columns; column += patch_columns)
            (product.c != nullptr ? multiply_patch<false> : multiply_patch<true>)(product, panel.data(),
                                                                                  b.data() + column * depth,
                                                                                  row, column);
    }
}

template <class Value>
Value* find_matrix(const Context& context, const void* address, size_t lines, int length, int stride,
                   const char* what) {
    require(stride >= std::max(length, 1), CUDA_ERROR_INVALID_VALUE, "{} has a stride of {} for lines of {}",
            what, stride, length);
    if (lines == 0 || length == 0) return nullptr;
    const size_t bytes = ((lines - 1) * stride + length) * sizeof(Value);
    return reinterpret_cast<Value*>(own_device_memory(context, address, bytes, sizeof(Value), what));
}

float host_scalar(const void* address, bool is_half) {
    require(address != nullptr, CUDA_ERROR_INVALID_VALUE, "alpha or beta is null");
    return is_half ? *static_cast<const _Float16*>(address) : *static_cast<const float*>(address);
}

int blas_call(const char* name, const std::function<void(Lock&)>& body) {
    switch (call(name, body)) {
        case CUDA_SUCCESS: return 0;
        case CUDA_ERROR_INVALID_VALUE: return cublas_invalid_value;
        case CUDA_ERROR_NOT_SUPPORTED: return cublas_not_supported;
        case CUDA_ERROR_NOT_INITIALIZED:
        case CUDA_ERROR_INVALID_CONTEXT:
        case CUDA_ERROR_INVALID_HANDLE: return cublas_not_initialised;
        default: return cublas_execution_failed;
    }
}

}  // namespace
}  // namespace inspan::emulator

using namespace inspan::emulator;

int cublasCreate_v2(void** handle) {
    return blas_call(__func__, [&](Lock&) {
        if (settings().no_cublas) throw Error{CUDA_ERROR_NOT_INITIALIZED, ""};
        forbid_during_capture();
        *handle = BlasHandles::add(std::make_shared<Blas>(current_context()));
    });
}

int cublasDestroy_v2(void* handle) {
    return blas_call(__func__, [&](Lock&) { BlasHandles::remove(handle, "cuBLAS handle"); });
}

int cublasSetStream_v2(void* handle, CUstream stream) {
    return blas_call(__func__, [&](Lock&) {
        find_stream(stream);
        BlasHandles::of_current_context(handle, "cuBLAS handle")->stream = stream;
    });
}

int cublasSetWorkspace_v2(void* handle, void* workspace, size_t bytes) {
    return blas_call(__func__, [&](Lock&) {
        const std::shared_ptr<Blas> blas = BlasHandles::of_current_context(handle, "cuBLAS handle");
        if (bytes > 0) own_device_memory(*blas->context, workspace, bytes, 256, "the workspace");
    });
}

int cublasGemmEx(void* handle, int a_form, int b_form, int m, int n, int k, const void* alpha, const void* a,
                 cudaDataType a_type, int a_stride, const void* b, cudaDataType b_type, int b_stride,
                 const void* beta, void* c, cudaDataType c_type, int c_stride, int compute_type,
                 int algorithm) {
    return blas_call(__func__, [&](Lock&) {
        const std::shared_ptr<Blas> blas = BlasHandles::of_current_context(handle, "cuBLAS handle");
        const std::shared_ptr<Stream> stream = find_stream(blas->stream);
        const bool in_halves = compute_type == cublas_compute_16f;
        require(a_form == cublas_transposed && b_form == cublas_as_it_is && a_type == CUDA_R_16F &&
                    b_type == CUDA_R_16F && c_type == (in_halves ? CUDA_R_16F : CUDA_R_32F) &&
                    (in_halves || compute_type == cublas_compute_32f) &&
                    (algorithm == cublas_default_algorithm || algorithm == cublas_default_tensor_algorithm),
                CUDA_ERROR_NOT_SUPPORTED,
                "only a transposed A times B is emulated, from halves to the type of the sums, by the "
                "default algorithm");
        require(m >= 0 && n >= 0 && k >= 0, CUDA_ERROR_INVALID_VALUE, "a size is negative");
        const Context& context = *blas->context;
        Product product{};
        product.rows = m, product.columns = n, product.depth = k;
        product.alpha = host_scalar(alpha, in_halves), product.beta = host_scalar(beta, in_halves);
        product.a = find_matrix<uint16_t>(context, a, m, k, a_stride, "A");
        product.b = find_matrix<uint16_t>(context, b, n, k, b_stride, "B");
        if (in_halves) product.c_in_halves = find_matrix<_Float16>(context, c, n, m, c_stride, "C");
        if (!in_halves) product.c = find_matrix<float>(context, c, n, m, c_stride, "C");
        product.a_stride = a_stride, product.b_stride = b_stride, product.c_stride = c_stride;
        const auto advance = [product](Random&) {
            multiply(product);
            return Progress{.is_finished = true, .has_signalled = false};
        };
        issue(stream, {advance, "cublasGemmEx"});
    });
}
