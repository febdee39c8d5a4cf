// cuBLAS's product of halves, for large batches. It is loaded at run time, and all else works without it.
#pragma once

#include <optional>

#include "backend/cuda/driver.h"

namespace inspan::cuda {

class Cublas {
public:
    // Empty if the library is missing, or cannot start on this driver.
    static std::optional<Cublas> open(const Stream& stream, const Memory& workspace);

    // Rows of `columns` halves.
    struct Operands {
        const uint16_t* weights;
        int weight_rows;
        const uint16_t* inputs;
        int input_rows;
        int columns;
    };

    // output[i][j] = scale × inputs[i] · weights[j], summed in floats.
    void multiply(const Operands& operands, float scale, float* output, int output_stride) const;
    // Likewise, summed in halves and with no scale.
    void multiply(const Operands& operands, uint16_t* output, int output_stride) const;

private:
    Handle handle_;
};

}  // namespace inspan::cuda
