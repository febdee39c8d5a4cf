// A rank's slices in host memory, laid out for the kernels.
#pragma once

#include <vector>

#include "backend/cpu/pages.h"
#include "backend/executor.h"
#include "kernels/matrix.h"

namespace inspan {

class CpuWeights {
public:
    explicit CpuWeights(const Assignment& assignment);

    // Of a norm or a bias.
    const std::vector<float>& vector(int64_t slice) const { return vectors_[slice]; }

    // `index` counts the slice's experts or heads.
    kernels::Matrix matrix(int64_t slice, int64_t index = 0) const {
        kernels::Matrix result = first_matrices_[slice];
        result.data += index * round_up(result.bytes(), 64);
        return result;
    }

private:
    Pages pages_;
    // Both have an entry for each slice.
    std::vector<kernels::Matrix> first_matrices_;
    std::vector<std::vector<float>> vectors_;
};

}  // namespace inspan
