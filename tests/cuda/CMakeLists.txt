# The kernels' tests. They run on whichever driver the environment gives: a card's, or here the emulator.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(inspan-cuda-tests ${sources})
target_link_libraries(inspan-cuda-tests PRIVATE backend_cuda GTest::gtest)
target_precompile_headers(inspan-cuda-tests PRIVATE <filesystem> <thread> <fmt/ranges.h> <gtest/gtest.h> <nlohmann/json.hpp>)

function(add_emulated_test name filter)
    add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/tests/emulator/run $<TARGET_FILE:inspan-cuda-tests>
        --gtest_filter=${filter})
    set_tests_properties(${name} PROPERTIES TIMEOUT 300 ENVIRONMENT "${ARGN}")
endfunction()

add_emulated_test(cuda_kernels_test -*Links*:*Emulator*)
add_emulated_test(cuda_faults_test *Emulator* INSPAN_EMULATOR_PEERS=1)
# Each of these seeds has another policy for the order of streams.
foreach(seed 0 1 2)
    add_emulated_test(cuda_links_seed_${seed}_test *Links*-*Emulator*
        INSPAN_EMULATOR_GPUS=8 INSPAN_EMULATOR_PEERS=1 INSPAN_EMULATOR_SEED=${seed})
endforeach()
# With no peer access, the ranks that use peer memory share a card, and the others cannot use it by mistake.
add_emulated_test(cuda_links_without_peers_test *Links*-*Emulator* INSPAN_EMULATOR_GPUS=3 INSPAN_EMULATOR_SEED=5)
