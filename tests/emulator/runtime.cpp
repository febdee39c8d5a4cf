// The few functions of CUDA's runtime that NCCL needs on ggml's tensors, built on the driver's as NVIDIA's
// are. The statuses that they return have the same numbers in both.
#include <atomic>

#include "calls.h"
#include "libraries.h"
#include "settings.h"

using namespace inspan::emulator;

// A rank is a thread, and a tensor of ggml does not tell whose it is, so each thread that asks gets the next
// device.
int cudaPointerGetAttributes(PointerAttributes* attributes, const void*) {
    static std::atomic<int> threads_seen = 0;
    thread_local const int thread = threads_seen++;
    if (const CUresult status = cuInit(0); status != CUDA_SUCCESS) return status;
    *attributes = {.type = settings().adopts_tensors ? cuda_device_memory : 0,
                   .device = thread % static_cast<int>(settings().visible.size())};
    return CUDA_SUCCESS;
}

int cudaSetDevice(int device) {
    CUcontext context = nullptr;
    CUresult status = cuInit(0);
    if (status == CUDA_SUCCESS) status = cuDevicePrimaryCtxRetain(&context, device);
    return status == CUDA_SUCCESS ? cuCtxSetCurrent(context) : status;
}

int cudaStreamCreateWithFlags(CUstream* stream, unsigned flags) {
    return cuStreamCreate(stream, flags);
}

int cudaStreamQuery(CUstream handle) {
    return cuStreamQuery(handle);
}

const char* cudaGetErrorString(int status) {
    const char* text = nullptr;
    return cuGetErrorString(static_cast<CUresult>(status), &text) == CUDA_SUCCESS ? text
                                                                                  : "unrecognized error code";
}
