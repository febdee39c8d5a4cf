// What a scheduler has to share out.
#pragma once

#include <algorithm>

#include "base/range.h"
#include "base/units.h"

namespace inspan {

// Of the cache in host memory, over all ranks.
struct HostLimits {
    Bytes bytes = 0;  // 0 if there is none
    // What a unit of each pool takes.
    Bytes cell_bytes = 0;
    Bytes ring_cell_bytes = 0;
    Bytes slot_bytes = 0;
};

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

    HostLimits host;

    bool has_slots() const { return window > 0 || recurrent; }
    int64_t window_start(int64_t position) const { return std::max<int64_t>(0, position - window + 1); }
    // Whether a sequence can go on at `position` from the state after `length` tokens, whose ring has those
    // from `oldest` on.
    bool can_resume(int64_t position, int64_t length, int64_t oldest) const {
        return position > 0 && (!recurrent || position == length) &&
               (window == 0 || window_start(position) >= oldest);
    }
};

// Computing fewer tokens than this is cheaper than copying a page, or than keeping a page or a slot for them.
inline int64_t few_tokens(int64_t cells_in_page) {
    return divide_up(cells_in_page, 16);
}

}  // namespace inspan
