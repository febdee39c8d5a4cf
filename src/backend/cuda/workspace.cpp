#include "backend/cuda/workspace.h"

namespace inspan::cuda {

Workspace::Workspace(std::shared_ptr<const Resident> own_resident, int own_half)
    : resident(std::move(own_resident)),
      half(own_half),
      inputs(resident->assignment.model.spec().config, resident->assignment.program, resident->gpu.info(),
             resident->sizes[static_cast<size_t>(Buffer::inputs)]) {
    for (auto i = static_cast<size_t>(Buffer::hidden); i < own_buffers; ++i)
        buffers[i] = {Memory::Kind::device, resident->sizes[i], "activations"};
    for (const Segment& segment : resident->assignment.program.segments)
        ops.insert(ops.end(), segment.ops.begin(), segment.ops.end());
}

const Memory& Workspace::buffer(Buffer which) const {
    const auto index = static_cast<size_t>(which);
    return index < own_buffers ? buffers[index] : resident->buffer(which);
}

}  // namespace inspan::cuda
