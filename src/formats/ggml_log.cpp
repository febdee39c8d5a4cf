#include "formats/ggml_log.h"

#include <atomic>
#include <cstdio>
#include <utility>

#include "base/strings.h"

namespace inspan {
namespace {

std::atomic<bool> shown = false;
thread_local std::string first_error;

}  // namespace

void record_ggml_log(ggml_log_level level, const char* text, void* /*unused*/) {
    if (shown) std::fputs(text, stderr);
    if (level != GGML_LOG_LEVEL_ERROR || !first_error.empty()) return;
    // Lines open with the name of the C function, which tells a user nothing.
    const std::string_view line = text;
    const size_t colon = line.find(": ");
    first_error = trim(colon < line.find(' ') ? line.substr(colon + 2) : line);
}

void show_ggml_log() {
    shown = true;
}

std::string take_ggml_error() {
    return first_error.empty() ? "no reason given" : std::exchange(first_error, {});
}

}  // namespace inspan
