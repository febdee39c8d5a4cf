// Settings and counts of the emulator, for the suites that have "Emulator" in their name.
#pragma once

#include <functional>
#include <string>

#include "base/json.h"

namespace inspan::cuda::test {

// Holds for as long as this lives. It throws if the driver is not the emulator.
class EmulatorSetting {
public:
    // The name is what follows INSPAN_EMULATOR_.
    EmulatorSetting(const std::string& name, const std::string& value);
    EmulatorSetting(const EmulatorSetting&) = delete;
    ~EmulatorSetting();

private:
    int (*const read_settings_)();
    const std::string variable_;
    const std::string before_;
};

Json emulator_counts();

// Of a kernel's calls of load_weights.
struct Loads {
    double bytes;
    double sector_bytes;  // of all the sectors that each load touches
};
Loads count_loads(const char* kernel, const std::function<void()>& run);

// Expects a comparison to pass, and then to fail under the fault.
void expect_fault_to_show(const std::string& fault, const std::function<void()>& compare);

}  // namespace inspan::cuda::test
