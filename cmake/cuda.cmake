# Compiles the CUDA kernels into the program. Without INSPAN_NVCC it has none, and needs nothing of CUDA's.
set(source ${PROJECT_BINARY_DIR}/embedded/cuda_kernels.cpp)
file(CONFIGURE OUTPUT ${source} @ONLY CONTENT [[
asm(".section .rodata\n.balign 16\n.globl inspan_kernels_start, inspan_kernels_end\n"
    "inspan_kernels_start:\n@include_kernels@inspan_kernels_end:\n.previous\n");
]])
target_sources(cuda PRIVATE ${source})
