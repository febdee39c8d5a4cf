// How a refused call or a failed kernel travels to the function that returns its status.
#pragma once

#include <cuda.h>

#include <cstdio>
#include <format>
#include <string>

namespace inspan::emulator {

struct Error {
    CUresult status;
    // Empty for what a correct program meets too, such as a full device.
    std::string message;
};

template <class... Arguments>
void require(bool holds, CUresult status, std::format_string<const Arguments&...> text,
             const Arguments&... arguments) {
    if (!holds) throw Error{status, std::format(text, arguments...)};
}

// A status says too little to find a mistake by, so its reason goes to standard error.
inline void report(const std::string& where, const Error& error) {
    if (!error.message.empty())
        std::fprintf(stderr, "emulator: %s: %s\n", where.c_str(), error.message.c_str());
}

}  // namespace inspan::emulator
