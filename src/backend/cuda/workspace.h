// What one half of a step, or a whole one, has for itself on the device.
#pragma once

#include "backend/cuda/resident.h"
#include "backend/cuda/step_inputs.h"

namespace inspan::cuda {

struct Workspace {
    Workspace(std::shared_ptr<const Resident> resident, int half);

    const Memory& buffer(Buffer which) const;
    float* floats(const Operand& operand) const {
        return buffer(*buffer_of(operand.value, operand.rows)).at<float>();
    }

    const std::shared_ptr<const Resident> resident;
    const int half;
    StepInputs inputs;
    std::array<Memory, own_buffers> buffers;
    std::vector<Op> ops;  // of all segments
};

}  // namespace inspan::cuda
