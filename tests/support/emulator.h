// Gives the programs that a test starts emulated CUDA devices.
#pragma once

#include <optional>

#include "support/process.h"

namespace inspan::test {

class EmulatedGpus {
public:
    // `settings` are the emulator's variables without their prefix, such as {"PEERS", "1"}.
    explicit EmulatedGpus(int count, const Environment& settings = {});
    ~EmulatedGpus();
    EmulatedGpus(const EmulatedGpus&) = delete;
    EmulatedGpus& operator=(const EmulatedGpus&) = delete;

private:
    std::map<std::string, std::optional<std::string>> before_;
};

// "--devices CUDA0,CUDA1 ".
std::string cuda_devices(int count);

}  // namespace inspan::test
