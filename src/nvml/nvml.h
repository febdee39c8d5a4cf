// NVIDIA's management library, loaded at run time. As in nvml.h, every function returns 0 for success, a
// device is an opaque pointer, and enums are ints.
#pragma once

#include <optional>
#include <string>

namespace inspan {

class Nvml {
public:
    static constexpr const char* usual_library = "libnvidia-ml.so.1";
    static constexpr unsigned most_nvlinks = 18;

    // Starts the driver, which a sick GPU can block for ever.
    explicit Nvml(const char* library = usual_library);
    ~Nvml();
    Nvml(const Nvml&) = delete;
    Nvml& operator=(const Nvml&) = delete;

    bool is_installed() const { return library_ != nullptr; }
    // What starting it returned.
    int status() const { return status_; }

    template <class... Arguments>
    int call(const char* name, Arguments... arguments) const {
        const auto function = reinterpret_cast<int (*)(Arguments...)>(find(name));
        return function == nullptr ? missing_function : function(arguments...);
    }

    // The number that the function `name` gives for the device, or else `unknown`.
    std::string number(const char* name, void* device, const char* unknown) const;
    // Empty if the device has no such link.
    std::optional<bool> is_nvlink_active(void* device, unsigned link) const;
    std::string error_text(int code) const;

private:
    static constexpr int missing_function = 13;

    void* find(const char* name) const;

    void* library_;
    int status_;
};

}  // namespace inspan
