// What one half of a step, or a whole one, has for itself on the device.
#pragma once

#include "backend/cuda/resident.h"
#include "backend/cuda/step_inputs.h"

namespace inspan::cuda {

class Workspace {
public:
    Workspace(std::shared_ptr<const Resident> own_resident, int own_half);

    const Memory& buffer(Buffer which) const;
    // Null for no_value, and for a value that never exists as floats.
    float* floats(ValueId value) const;
    const Memory& prepared(ValueId value) const { return *home(WorkingMemory::prepared_of(value)); }

    const std::shared_ptr<const Resident> resident;
    const int half;
    StepInputs inputs;

private:
    const Memory* home(size_t lifetime) const;

    std::array<Memory, own_buffers> buffers_;
    std::vector<Memory> values_;
};

}  // namespace inspan::cuda
