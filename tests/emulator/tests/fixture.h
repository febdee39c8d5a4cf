// Emulated devices for a test, driven through the driver's own functions.
#pragma once

#include <cuda.h>
#include <gmock/gmock.h>

#include <cstring>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "hooks.h"
#include "parameters.h"

#define CHECK(call) EXPECT_EQ(static_cast<int>(call), 0)

namespace inspan::emulator {

using cuda::Trial;
using testing::Each;
using testing::HasSubstr;
using testing::Not;

inline CUdeviceptr address_of(const void* pointer) {
    return reinterpret_cast<CUdeviceptr>(pointer);
}

// In the shell's command, $folder is the emulator's build folder, and $script is what ./dev emulate runs.
inline FILE* start_command(const std::string& command) {
    const std::string names = "export folder='" EMULATOR_FOLDER "' script='" EMULATOR_SCRIPT "'\n";
    return popen((names + command).c_str(), "r");  // NOLINT(bugprone-command-processor)
}

// Its exit code and its output.
inline std::pair<int, std::string> finish_command(FILE* command) {
    std::string output;
    for (int letter = 0; (letter = std::fgetc(command)) != EOF;) output += static_cast<char>(letter);
    const int status = pclose(command);
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, output};
}

struct Shape {
    unsigned blocks = 1, threads = 32, shared_bytes = 0;
};

// One stream of a device. Each call makes its context current. Releasing the context frees all that it has.
class Gpu {
public:
    explicit Gpu(int ordinal = 0) : ordinal_(ordinal) {
        CHECK(cuInit(0));
        CHECK(cuDevicePrimaryCtxRetain(&context, ordinal));
        use();
        CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
        CHECK(cuModuleLoad(&module, EMULATOR_FOLDER "/test-kernels.so"));
    }
    Gpu(const Gpu&) = delete;
    Gpu& operator=(const Gpu&) = delete;
    ~Gpu() { CHECK(cuDevicePrimaryCtxRelease(ordinal_)); }

    void use() const { CHECK(cuCtxSetCurrent(context)); }

    template <class Value = int>
    Value* allocate(size_t count) const {
        use();
        CUdeviceptr address = 0;
        CHECK(cuMemAlloc(&address, count * sizeof(Value)));
        return reinterpret_cast<Value*>(address);  // NOLINT(performance-no-int-to-ptr)
    }

    template <class Value = int>
    Value* pin(size_t count, unsigned flags = 0) const {
        use();
        void* address = nullptr;
        CHECK(cuMemHostAlloc(&address, count * sizeof(Value), flags));
        return static_cast<Value*>(address);
    }

    CUresult copy(void* target, const void* source, size_t bytes) const {
        use();
        return cuMemcpyAsync(address_of(target), address_of(source), bytes, stream);
    }

    CUresult wait() const {
        use();
        return cuStreamSynchronize(stream);
    }

    void wait_for(const Gpu& other) const {
        other.use();
        CUevent event = nullptr;
        CHECK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
        CHECK(cuEventRecord(event, other.stream));
        use();
        CHECK(cuStreamWaitEvent(stream, event, 0));
        CHECK(cuEventDestroy(event));
    }

    template <class Value>
    Value* upload(const std::vector<Value>& values) const {
        auto* const pinned = pin<Value>(values.size());
        auto* const target = allocate<Value>(values.size());
        std::ranges::copy(values, pinned);
        CHECK(copy(target, pinned, values.size() * sizeof(Value)));
        CHECK(wait());
        return target;
    }

    template <class Value>
    std::vector<Value> download(const Value* source, size_t count) const {
        auto* const pinned = pin<Value>(count);
        CHECK(copy(pinned, source, count * sizeof(Value)));
        CHECK(wait());
        return {pinned, pinned + count};
    }

    CUfunction function(const char* name) const {
        use();
        CUfunction found = nullptr;
        CHECK(cuModuleGetFunction(&found, module, name));
        return found;
    }

    CUresult launch(const char* name, Shape shape, Trial trial) const {
        void* parameters = &trial;
        return cuLaunchKernel(function(name), shape.blocks, 1, 1, shape.threads, 1, 1, shape.shared_bytes,
                              stream, &parameters, nullptr);
    }

    // What the emulator says of a launch that must fail with `status`.
    std::string failure(const char* name, Shape shape, Trial trial, CUresult status) const {
        testing::internal::CaptureStderr();
        CHECK(launch(name, shape, trial));
        EXPECT_EQ(wait(), status);
        return testing::internal::GetCapturedStderr();
    }

    CUgraphExec capture(const std::function<void()>& issue) const {
        use();
        CUgraph graph = nullptr;
        CUgraphExec executable = nullptr;
        CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
        issue();
        CHECK(cuStreamEndCapture(stream, &graph));
        CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
        CHECK(cuGraphDestroy(graph));
        CHECK(cuGraphUpload(executable, stream));
        return executable;
    }

    CUcontext context = nullptr;
    CUstream stream = nullptr;
    CUmodule module = nullptr;

private:
    int ordinal_;
};

class Emulator : public testing::Test {
protected:
    Emulator() { unset_all(); }
    ~Emulator() override { unset_all(); }

    // It counts from the next time that no Gpu exists.
    static void set(const std::string& name, const std::string& value) {
        setenv(("INSPAN_EMULATOR_" + name).c_str(), value.c_str(), 1);
    }

    // Makes the counts start from 0, and returns their file.
    std::string count_afresh() const {
        set("COUNTS", counts_file_);
        return counts_file_;
    }

    static nlohmann::json counts() { return nlohmann::json::parse(inspan_emulator_counts()); }

private:
    void unset_all() const {
        for (const char* name : {"ARCH", "COUNTS", "FAULT", "GPUS", "MEMORY", "PEERS", "SECTORS", "SEED"})
            unsetenv((std::string("INSPAN_EMULATOR_") + name).c_str());
        unsetenv("CUDA_VISIBLE_DEVICES");
        unsetenv("NCCL_STAND_IN");
        unlink(counts_file_.c_str());
    }

    std::string counts_file_ = testing::TempDir() + "emulator-counts-" + std::to_string(getpid());
};

}  // namespace inspan::emulator
