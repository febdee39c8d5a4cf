// Recognises the tensors in which each quantiser stores a matrix, and checks that they agree.
#pragma once

#include "formats/quantization_config.h"
#include "formats/quantized_matrix.h"

namespace inspan {

struct QuantizedTensor {
    std::string name;  // of the weights that it stands for
    QuantizedMatrix matrix;
    std::vector<std::string> companions;  // its other tensors
};

// Empty unless `entry` holds the codes of a matrix. Of remote files it reads neither `scale` nor the order of
// the groups.
std::optional<QuantizedTensor> recognize_quantized(const Safetensors& files, const Safetensors::Entry& entry,
                                                   const QuantizationConfig& config);

}  // namespace inspan
