# Compiles the CUDA kernels into the program. Without INSPAN_NVCC it has none, and needs nothing of CUDA's.
set(INSPAN_NVCC "" CACHE STRING "The nvcc that compiles the CUDA kernels, or nothing for a program without them")
set(INSPAN_CUDA_ARCHITECTURES 75 80 86 89 90 120 CACHE STRING "Those that get machine code")
# The driver compiles PTX for any later card. That of 120 would leave out 100 and its relatives.
set(ptx_architecture 90)

set(stem ${PROJECT_BINARY_DIR}/embedded/cuda_kernels)
set(include_kernels "")
if(INSPAN_NVCC)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cmake/nvcc.flags)
    file(STRINGS cmake/nvcc.flags flags REGEX "^-")
    foreach(architecture ${INSPAN_CUDA_ARCHITECTURES})
        list(APPEND flags --generate-code=arch=compute_${architecture},code=sm_${architecture})
        if(architecture EQUAL ptx_architecture)
            list(APPEND flags --generate-code=arch=compute_${architecture},code=compute_${architecture})
        endif()
    endforeach()
    # ptxas's report is long, so it goes into a file, which is shown only for an error.
    add_custom_command(OUTPUT ${stem}.fatbin BYPRODUCTS ${stem}.log DEPFILE ${stem}.d
        COMMAND sh -c [["$@" 2>"$0" || ! cat "$0"]] ${stem}.log
            ${INSPAN_NVCC} ${flags} -ccbin ${CMAKE_CXX_COMPILER} -I${PROJECT_SOURCE_DIR}/src -MD -MF ${stem}.d
            -o ${stem}.fatbin ${PROJECT_SOURCE_DIR}/src/cuda_kernels/kernels.cu
        DEPENDS ${INSPAN_NVCC} COMMENT "Compiling the CUDA kernels" VERBATIM)
    set(include_kernels ".incbin \\\"${stem}.fatbin\\\"\\n")
    set_source_files_properties(${stem}.cpp PROPERTIES OBJECT_DEPENDS ${stem}.fatbin)
endif()

file(CONFIGURE OUTPUT ${stem}.cpp @ONLY CONTENT [[
asm(".section .rodata\n.balign 16\n.globl inspan_kernels_start, inspan_kernels_end\n"
    "inspan_kernels_start:\n@include_kernels@inspan_kernels_end:\n.previous\n");
]])
set_source_files_properties(${stem}.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
target_sources(backend_cuda PRIVATE ${stem}.cpp)
