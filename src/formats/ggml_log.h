// Keeps the chatter of ggml and libllama off the terminal, and their errors for our own messages.
#pragma once

#include <ggml.h>

#include <string>

namespace inspan {

// The callback to give to ggml_log_set and llama_log_set.
void record_ggml_log(ggml_log_level level, const char* text, void* unused);

// Prints every line as well, for --verbose.
void show_ggml_log();

// The first error that ggml logged on this thread since the last call.
std::string take_ggml_error();

}  // namespace inspan
