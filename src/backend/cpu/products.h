// Products by dense matrices on the CPU.
#pragma once

#include <optional>

#include "backend/cpu/step.h"

namespace inspan {

class CpuProducts {
public:
    // `prepared` has room for the largest input, in the kernel's layout.
    CpuProducts(const CpuStep& step, std::byte* prepared) : step_(step), prepared_(prepared) {}

    // The products from `first` on that have its input, such as query, key and value. They are one job, so
    // the threads meet only once.
    Range joined_with(ValueId first) const;
    void multiply(Range nodes);
    void multiply_heads(ValueId id) const;
    // For a new step, and when others have used the room.
    void forget_input() { input_.reset(); }

private:
    kernels::Matrix matrix_of(int64_t id) const {
        return step_.weights.matrix(step_.graph.nodes[id].slices[0]);
    }
    void multiply_rows(ValueId id, const kernels::Activations& input, Range rows) const;

    const CpuStep& step_;
    std::byte* const prepared_;
    std::optional<std::pair<ValueId, kernels::ActivationFormat>> input_;
};

}  // namespace inspan
