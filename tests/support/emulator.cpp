#include "support/emulator.h"

#include <cstdlib>

namespace inspan::test {

EmulatedGpus::EmulatedGpus(int count, const Environment& settings) {
    const auto set = [&](const std::string& name, const char* value) {
        const char* old = std::getenv(name.c_str());
        before_.emplace(name, old != nullptr ? std::optional<std::string>(old) : std::nullopt);
        value != nullptr ? setenv(name.c_str(), value, 1) : unsetenv(name.c_str());
    };
    set("LD_LIBRARY_PATH", STAND_INS "/../emulator");
    set("INSPAN_CUDA_KERNELS", STAND_INS "/../emulator/kernels.so");
    set("CUDA_VISIBLE_DEVICES", nullptr);
    set("INSPAN_EMULATOR_GPUS", std::to_string(count).c_str());
    for (const auto& [name, value] : settings) set("INSPAN_EMULATOR_" + name, value.c_str());
}

EmulatedGpus::~EmulatedGpus() {
    for (const auto& [name, value] : before_)
        value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
}

std::string cuda_devices(int count) {
    std::vector<std::string> names(count);
    for (int i = 0; i < count; ++i) names[i] = fmt::format("CUDA{}", i);
    return fmt::format("--devices {} ", fmt::join(names, ","));
}

}  // namespace inspan::test
