// What config.json's quantization_config says about how the weights are stored.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace inspan {

struct QuantizationConfig {
    // The weights that share a scale. 0 stands for all rows, or all columns.
    struct Block {
        int64_t rows = 1;
        int64_t columns = 0;
    };
    struct Scheme {
        int bits;
        Block block;
    };

    std::string method;  // in lower case; empty if none is named
    std::vector<Scheme> schemes;
    bool is_symmetric = true;      // every zero point is the middle code
    bool zeros_are_lower = false;  // the first GPTQ format stores each zero point less one
};

// That of config.json, which a multimodal model may keep with its text model's fields.
Fields quantization_fields(const Fields& config);

// Refuses, by name, any method or option that cannot be imported.
QuantizationConfig read_quantization_config(const Fields& config);

}  // namespace inspan
