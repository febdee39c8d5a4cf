#include "emulator.h"

#include <dlfcn.h>
#include <gtest/gtest-spi.h>

#include <cstdlib>

#include "base/error.h"
#include "base/strings.h"

namespace inspan::cuda::test {
namespace {

template <class Signature>
Signature* emulator_hook(const char* name) {
    void* found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    if (found == nullptr) throw failure("this test needs the emulator; on a card, filter out *Emulator*");
    return reinterpret_cast<Signature*>(found);
}

}  // namespace

EmulatorSetting::EmulatorSetting(const std::string& name, const std::string& value)
    : read_settings_(emulator_hook<int()>("inspan_emulator_read_settings")),
      variable_("INSPAN_EMULATOR_" + name),
      before_(environment(variable_.c_str())) {
    setenv(variable_.c_str(), value.c_str(), 1);
    EXPECT_EQ(read_settings_(), 0);
}

EmulatorSetting::~EmulatorSetting() {
    setenv(variable_.c_str(), before_.c_str(), 1);
    EXPECT_EQ(read_settings_(), 0);
}

Json emulator_counts() {
    return Json::parse(emulator_hook<const char*()>("inspan_emulator_counts")());
}

Loads count_loads(const char* kernel, const std::function<void()>& run) {
    const EmulatorSetting counting("SECTORS", "1");
    const Json before = emulator_counts();
    run();
    const Json after = emulator_counts();
    const auto added = [&](const char* count) {
        return after.at(count).value(kernel, 0.0) - before.at(count).value(kernel, 0.0);
    };
    return {added("weight_bytes_loaded_by_name"), added("weight_sector_bytes_by_name")};
}

void expect_fault_to_show(const std::string& fault, const std::function<void()>& compare) {
    compare();
    const EmulatorSetting setting("FAULT", fault);
    testing::TestPartResultArray failures;
    {
        using Reporter = testing::ScopedFakeTestPartResultReporter;
        const Reporter reporter(Reporter::INTERCEPT_ONLY_CURRENT_THREAD, &failures);
        compare();
    }
    EXPECT_GT(failures.size(), 0) << "the comparison passed with " << fault;
}

}  // namespace inspan::cuda::test
