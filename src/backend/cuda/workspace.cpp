#include "backend/cuda/workspace.h"

namespace inspan::cuda {

Workspace::Workspace(std::shared_ptr<const Resident> own_resident, int own_half)
    : resident(std::move(own_resident)),
      half(own_half),
      inputs(resident->assignment.graph, resident->gpu.info(),
             resident->memory.sizes[static_cast<size_t>(Buffer::inputs)]),
      values_(allocate_buffers(resident->memory.own)) {
    for (size_t i = static_cast<size_t>(Buffer::inputs) + 1; i < own_buffers; ++i)
        buffers_[i] = {Memory::Kind::device, resident->memory.sizes[i], "activations"};
}

const Memory& Workspace::buffer(Buffer which) const {
    const auto index = static_cast<size_t>(which);
    return index < own_buffers ? buffers_[index] : resident->buffer(which);
}

const Memory* Workspace::home(size_t lifetime) const {
    if (const int own = resident->memory.own.homes[lifetime]; own >= 0) return &values_[own];
    const int shared = resident->memory.shared.homes[lifetime];
    return shared >= 0 ? &resident->values()[shared] : nullptr;
}

float* Workspace::floats(ValueId value) const {
    const Memory* memory = value == no_value ? nullptr : home(WorkingMemory::floats_of(value));
    return memory != nullptr ? memory->at<float>() : nullptr;
}

}  // namespace inspan::cuda
