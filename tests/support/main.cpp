#include <gtest/gtest.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string_view>

#include "base/strings.h"
#include "engine/worker/worker.h"
#include "support/skips.h"

int main(int count, char** arguments) {
    // A Replica starts its worker from the running program.
    if (count == 2 && std::string_view(arguments[1]) == "worker") inspan::run_worker();
    std::signal(SIGPIPE, SIG_IGN);
    // Two software GPUs, and no real ones, whatever this machine has.
    setenv("VK_DRIVER_FILES", LAVAPIPE_ICD, 1);
    setenv("GGML_VK_VISIBLE_DEVICES", "0,0", 1);
    setenv("GGML_VK_DISABLE_COOPMAT", "1", 1);
    setenv("GGML_VK_DISABLE_COOPMAT2", "1", 1);
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    setenv("MESA_SHADER_CACHE_DIR", TEST_CACHE, 1);
    // Without this Mesa makes a folder of its own, and crashes if another process makes it first.
    setenv("XDG_RUNTIME_DIR", std::filesystem::temp_directory_path().c_str(), 0);
    setenv("INSPAN_CACHE", TEST_CACHE, 1);
    testing::InitGoogleTest(&count, arguments);
    // Listeners hear of a test's end in reverse order, so the printer reports the failure, and not the skip.
    if (!inspan::environment("INSPAN_TESTS_MUST_RUN").empty())
        testing::UnitTest::GetInstance()->listeners().Append(new inspan::test::SkipsFail);
    return RUN_ALL_TESTS();
}
