// The declarations follow cublas_api.h 12.9 and 13.0. Its enums are ints, and 0 is success.
#include "backend/cuda/cublas.h"

#include <dlfcn.h>

#include "base/error.h"

namespace inspan::cuda {
namespace {

template <class Signature>
Signature* cublas_function(const char* name) {
    static void* const library = [] {
        void* older = dlopen("libcublas.so.12", RTLD_NOW);
        return older != nullptr ? older : dlopen("libcublas.so.13", RTLD_NOW);
    }();
    return library == nullptr ? nullptr : reinterpret_cast<Signature*>(dlsym(library, name));
}

void check_cublas(int status, const char* what) {
    if (status != 0) throw failure("{} failed with status {}", what, status);
}

constexpr int cublas_floats = 0;
constexpr int cublas_halves = 2;

// cuBLAS reads matrices by columns, so to it our rows are columns already. The scale has the type of the
// sums.
template <class Value>
void gemm(void* handle, const Cublas::Operands& operands, Value scale, Value* output, int output_stride,
          int output_type, int sum_type) {
    constexpr int as_it_is = 0, transposed = 1, any_algorithm = -1;
    static const auto function =
        cublas_function<int(void*, int, int, int, int, int, const void*, const void*, int, int, const void*,
                            int, int, const void*, void*, int, int, int, int)>("cublasGemmEx");
    const auto& [weights, weight_rows, inputs, input_rows, columns] = operands;
    const Value zero = 0;
    check_cublas(function(handle, transposed, as_it_is, weight_rows, input_rows, columns, &scale, weights,
                          cublas_halves, columns, inputs, cublas_halves, columns, &zero, output, output_type,
                          output_stride, sum_type, any_algorithm),
                 "cublasGemmEx");
}

}  // namespace

std::optional<Cublas> Cublas::open(const Stream& stream, const Memory& workspace) {
    const auto create = cublas_function<int(void**)>("cublasCreate_v2");
    void* handle = nullptr;
    if (create == nullptr || create(&handle) != 0) return std::nullopt;
    Cublas cublas;
    cublas.handle_ = {handle, cublas_function<int(void*)>("cublasDestroy_v2")};
    // In this order, because setting the stream resets the workspace.
    check_cublas(cublas_function<int(void*, void*)>("cublasSetStream_v2")(handle, stream.handle()),
                 "cublasSetStream");
    check_cublas(cublas_function<int(void*, void*, size_t)>("cublasSetWorkspace_v2")(handle, workspace.at(),
                                                                                     workspace.size()),
                 "cublasSetWorkspace");
    return cublas;
}

void Cublas::multiply(const Operands& operands, float scale, float* output, int output_stride) const {
    constexpr int float_sums = 68;
    gemm(handle_.get(), operands, scale, output, output_stride, cublas_floats, float_sums);
}

void Cublas::multiply(const Operands& operands, uint16_t* output, int output_stride) const {
    constexpr int half_sums = 64;
    constexpr uint16_t one = 0x3C00;
    gemm(handle_.get(), operands, one, output, output_stride, cublas_halves, half_sums);
}

}  // namespace inspan::cuda
