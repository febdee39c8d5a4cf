# The emulator is a project of its own, because inspan builds without CUDA's headers and without Boost.
cmake_minimum_required(VERSION 3.28)
project(inspan-emulator LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Kernels call the library, but need no new link when it changes.
set(CMAKE_LINK_DEPENDS_NO_SHARED ON)
cmake_path(SET sources NORMALIZE ${PROJECT_SOURCE_DIR}/../../src)

add_compile_options(-Wall -Wextra -Wshadow -Werror -Wno-missing-field-initializers)
# nvcc fuses products with sums too. Hardening for control flow would only slow the jumps between fibers.
set(fast -O2 -march=native -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -fno-plt
    -fno-semantic-interposition -fno-stack-protector -fcf-protection=none)

find_path(CUDA_INCLUDE_DIR cuda.h PATHS ${EMULATOR_ENVIRONMENT}/targets/x86_64-linux/include NO_DEFAULT_PATH REQUIRED)
find_library(CONTEXT_LIBRARY boost_context PATHS ${EMULATOR_ENVIRONMENT}/lib NO_DEFAULT_PATH REQUIRED)
find_package(GTest REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)
include_directories(SYSTEM ${CUDA_INCLUDE_DIR} ${EMULATOR_ENVIRONMENT}/include)

add_library(counts OBJECT counts.cpp)
target_compile_options(counts PRIVATE -O1)
add_executable(emulator-counts counts_main.cpp)
target_link_libraries(emulator-counts PRIVATE counts)

add_library(inspan-emulator SHARED allocations.cpp block.cpp context.cpp cublas.cpp driver_devices.cpp
    driver_kernels.cpp driver_memory.cpp driver_streams.cpp fibers.cpp grid.cpp nccl.cpp runtime.cpp sectors.cpp
    settings.cpp signals.cpp tiles.cpp)
target_include_directories(inspan-emulator PRIVATE .)
target_compile_options(inspan-emulator PRIVATE ${fast})
target_link_libraries(inspan-emulator PUBLIC ${CONTEXT_LIBRARY} PRIVATE counts Threads::Threads ${CMAKE_DL_LIBS})
# Its threads and its signal handler outlive a dlclose.
target_link_options(inspan-emulator PRIVATE -Wl,-z,nodelete,-z,defs,-Bsymbolic-functions)
set_target_properties(inspan-emulator PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
foreach(name libcuda.so.1 libcublas.so.12 libnccl.so.2)
    file(CREATE_LINK libinspan-emulator.so ${PROJECT_BINARY_DIR}/${name} SYMBOLIC)
endforeach()

add_library(redirect MODULE redirect.cpp)
set_target_properties(redirect PROPERTIES PREFIX "")
target_compile_definitions(redirect PRIVATE EMULATOR_LIBRARY="$<TARGET_FILE:inspan-emulator>")
target_compile_options(redirect PRIVATE -fno-stack-protector)
target_link_options(redirect PRIVATE -nostdlib -Wl,-z,defs)
add_dependencies(inspan-emulator redirect)

add_library(alignment OBJECT alignment.cpp)
set_target_properties(alignment PROPERTIES CXX_VISIBILITY_PRESET hidden)

# Makes NAME.so, which cuModuleLoad takes, from CUDA sources.
function(emulated_module name)
    add_library(${name} MODULE ${ARGN})
    set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
    set_target_properties(${name} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden LINKER_LANGUAGE CXX)
    target_include_directories(${name} PRIVATE ${sources})
    # A frame must fit into a fiber's stack. Only one lane fills a tile, which the compiler cannot follow.
    target_compile_options(${name} PRIVATE ${fast} -include ${PROJECT_SOURCE_DIR}/device.h
        -fsanitize=alignment -fno-sanitize-recover=alignment -Wframe-larger-than=65536 -Wno-maybe-uninitialized)
    target_link_libraries(${name} PRIVATE alignment inspan-emulator)
    target_link_options(${name} PRIVATE -Wl,-z,defs)
endfunction()

file(GLOB kernel_sources CONFIGURE_DEPENDS ${sources}/cuda_kernels/*.cu)
emulated_module(kernels ${kernel_sources})
add_custom_target(emulator DEPENDS inspan-emulator kernels emulator-counts)

emulated_module(test-kernels tests/kernels.cu)
file(GLOB test_sources CONFIGURE_DEPENDS tests/*_test.cpp)
add_executable(emulator-tests ${test_sources})
add_dependencies(emulator-tests test-kernels emulator-counts)
target_include_directories(emulator-tests PRIVATE . tests)
target_compile_definitions(emulator-tests PRIVATE
    EMULATOR_FOLDER="${PROJECT_BINARY_DIR}" EMULATOR_SCRIPT="${PROJECT_SOURCE_DIR}/run")
target_link_libraries(emulator-tests PRIVATE inspan-emulator GTest::gmock_main nlohmann_json::nlohmann_json)
set_target_properties(emulator-tests PROPERTIES UNITY_BUILD ON)
