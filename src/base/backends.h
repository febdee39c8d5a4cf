// What runs a device, by the names that users see.
#pragma once

namespace inspan::backends {

constexpr const char* cpu = "cpu";
constexpr const char* cuda = "cuda";  // our own kernels
constexpr const char* ggml = "ggml";

}  // namespace inspan::backends
