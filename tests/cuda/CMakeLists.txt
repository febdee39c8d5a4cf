# The kernels' tests. They run on whichever driver the environment gives: a card's, or here the emulator.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(inspan-cuda-tests ${sources})
target_link_libraries(inspan-cuda-tests PRIVATE cuda GTest::gtest)
target_precompile_headers(inspan-cuda-tests PRIVATE <filesystem> <thread> <fmt/ranges.h> <gtest/gtest.h> <nlohmann/json.hpp>)

function(add_emulated_test name filter)
    add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/tests/emulator/run $<TARGET_FILE:inspan-cuda-tests>
        --gtest_filter=${filter})
    set_tests_properties(${name} PROPERTIES TIMEOUT 300 ENVIRONMENT "${ARGN}")
endfunction()

add_emulated_test(cuda_kernels_test -*Links*:*Emulator*)
