// What a scheduler has to share out.
#pragma once

#include "base/range.h"

namespace inspan {

struct SchedulerLimits {
    int64_t arena_cells;  // at least the longest prompt and output together
    int64_t page_cells;
    int64_t batch_tokens;
    int64_t outputs;  // the most runs of a step that want logits
    int64_t stages;
    int64_t arenas = 1;  // equal parts of the pool; a sequence lies within one

    int64_t arena_slots = 0;  // an arena has this many rings, and this many recurrent states
    int64_t window = 0;       // the longest of any layer; 0 if the model has no rings
    int64_t ring_cells = 0;   // at least window + batch_tokens - 1, or the longest sequence
    bool recurrent = false;

    bool has_slots() const { return window > 0 || recurrent; }
};

// Computing fewer tokens than this is cheaper than copying a page, or than keeping a page or a slot for them.
inline int64_t few_tokens(int64_t cells_in_page) {
    return divide_up(cells_in_page, 16);
}

}  // namespace inspan
