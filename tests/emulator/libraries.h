// The part of cuBLAS 12, NCCL 2 and CUDA's runtime that is emulated. Their headers come only in packages of
// hundreds of megabytes, so it is declared here. Their enums are ints, and 0 is success.
#pragma once

#include <cuda.h>
#include <library_types.h>

namespace inspan::emulator {

constexpr int cublas_not_initialised = 1;
constexpr int cublas_invalid_value = 7;
constexpr int cublas_execution_failed = 13;
constexpr int cublas_not_supported = 15;
constexpr int cublas_as_it_is = 0;
constexpr int cublas_transposed = 1;
constexpr int cublas_compute_16f = 64;
constexpr int cublas_compute_32f = 68;
constexpr int cublas_default_algorithm = -1;
constexpr int cublas_default_tensor_algorithm = 99;

constexpr int nccl_cuda_error = 1;
constexpr int nccl_system_error = 2;
constexpr int nccl_invalid_argument = 4;
constexpr int nccl_invalid_usage = 5;
constexpr int nccl_sum = 0;
constexpr int nccl_float32 = 7;
constexpr int nccl_bfloat16 = 9;

struct NcclId {
    char text[128];
};

constexpr int cuda_device_memory = 2;

struct PointerAttributes {
    int type;
    int device;
    void* device_pointer;
    void* host_pointer;
};

}  // namespace inspan::emulator

extern "C" {

int cublasCreate_v2(void** handle);
int cublasDestroy_v2(void* handle);
int cublasSetStream_v2(void* handle, CUstream stream);
int cublasSetWorkspace_v2(void* handle, void* workspace, size_t bytes);
int cublasGemmEx(void* handle, int a_form, int b_form, int m, int n, int k, const void* alpha, const void* a,
                 cudaDataType a_type, int a_stride, const void* b, cudaDataType b_type, int b_stride,
                 const void* beta, void* c, cudaDataType c_type, int c_stride, int compute_type,
                 int algorithm);

int ncclGetUniqueId(inspan::emulator::NcclId* id);
int ncclCommInitRank(void** handle, int ranks, inspan::emulator::NcclId id, int rank);
int ncclCommDestroy(void* handle);
int ncclAllReduce(const void* terms, void* sums, size_t count, int type, int operation, void* handle,
                  CUstream stream);
int ncclCommGetAsyncError(void* handle, int* status);
const char* ncclGetErrorString(int status);
const char* ncclGetLastError(void* handle);

int cudaPointerGetAttributes(inspan::emulator::PointerAttributes* attributes, const void* address);
int cudaSetDevice(int device);
int cudaStreamCreateWithFlags(CUstream* stream, unsigned flags);
int cudaStreamQuery(CUstream handle);
const char* cudaGetErrorString(int status);
}
