#include "cli/version.h"

#include <dlfcn.h>
#include <ggml.h>

#include "backend/cuda/gpu.h"
#include "base/error.h"
#include "hosts/cluster.h"
#include "kernels/instruction_set.h"

namespace inspan {
namespace {

// By their symbols, because ggml's own list of backends starts every driver.
std::vector<std::string> built_backends() {
    std::vector<std::string> names{"CPU"};
    if (cuda::has_kernels()) names.emplace_back("CUDA");
    for (const auto& [name, symbol] :
         {std::pair{"CUDA", "ggml_backend_cuda_reg"}, {"Vulkan", "ggml_backend_vk_reg"}}) {
        if (dlsym(RTLD_DEFAULT, symbol) != nullptr && names.back() != name) names.emplace_back(name);
    }
    return names;
}

// Highway calls AVX-512 "AVX3".
std::string instruction_set() {
    std::string name = kernels::instruction_sets().front();
    if (!name.starts_with("AVX3")) return name;
    return fmt::format("{} (AVX-512{})", name, name == "AVX3" ? "" : " with VNNI");
}

}  // namespace

std::string format_version() {
    return fmt::format("inspan {}\nbackends: {} (ggml {})\ninstruction set: {}", build_name(),
                       fmt::join(built_backends(), ", "), ggml_version(), instruction_set());
}

Json version_json() {
    return {{"build", build_name()},
            {"backends", built_backends()},
            {"ggml", ggml_version()},
            {"instruction_set", instruction_set()}};
}

}  // namespace inspan
