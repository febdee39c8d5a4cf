#include "nvml/nvml.h"

#include <dlfcn.h>
#include <fmt/format.h>

namespace inspan {

Nvml::Nvml(const char* library)
    : library_(dlopen(library, RTLD_NOW | RTLD_LOCAL)), status_(call("nvmlInit_v2")) {}

Nvml::~Nvml() {
    if (status_ == 0) call("nvmlShutdown");
}

void* Nvml::find(const char* name) const {
    return is_installed() ? dlsym(library_, name) : nullptr;
}

std::string Nvml::number(const char* name, void* device, const char* unknown) const {
    unsigned value = 0;
    return call(name, device, &value) == 0 ? std::to_string(value) : unknown;
}

std::optional<bool> Nvml::is_nvlink_active(void* device, unsigned link) const {
    int state = 0;
    if (call("nvmlDeviceGetNvLinkState", device, link, &state) != 0) return std::nullopt;
    return state == 1;
}

std::string Nvml::error_text(int code) const {
    const auto function = reinterpret_cast<const char* (*)(int)>(find("nvmlErrorString"));
    return function == nullptr ? fmt::format("error {}", code) : function(code);
}

}  // namespace inspan
