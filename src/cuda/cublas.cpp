// The declarations follow cublas_api.h 12.9 and 13.0. Its enums are ints, and 0 is success.
#include "cuda/cublas.h"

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

// cuBLAS reads matrices by columns, so to it our rows are columns already.
void Cublas::multiply(const uint16_t* weights, int weight_rows, const uint16_t* inputs, int input_rows,
                      int columns, float scale, float* output, int output_stride) const {
    constexpr int as_it_is = 0, transposed = 1, floats = 0, halves = 2, float_sums = 68, any_algorithm = -1;
    static const auto gemm =
        cublas_function<int(void*, int, int, int, int, int, const void*, const void*, int, int, const void*,
                            int, int, const void*, void*, int, int, int, int)>("cublasGemmEx");
    const float zero = 0;
    check_cublas(gemm(handle_.get(), transposed, as_it_is, weight_rows, input_rows, columns, &scale, weights,
                      halves, columns, inputs, halves, columns, &zero, output, floats, output_stride,
                      float_sums, any_algorithm),
                 "cublasGemmEx");
}

}  // namespace inspan::cuda
