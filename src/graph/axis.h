// The named dimensions along which a plan divides a model, and the sides of tensors in terms of them.
#pragma once

#include <string>
#include <vector>

#include "base/range.h"

namespace inspan {

using AxisId = int;
constexpr AxisId no_axis = -1;

struct Axis {
    enum class Kind {
        heads,     // a rank has whole groups, or a part of one
        kv_heads,  // one for each group of `parent`; a rank has those that its heads use
        channels,
        experts,
        expert_channels,  // divided among the ranks that hold the same experts
        vocabulary,
    };

    std::string name;  // in plans
    Kind kind;
    int64_t size;
    int64_t group = 1;    // of heads: how many share a KV head
    int64_t granule = 1;  // of heads: kernels prefer multiples of this
    AxisId parent = no_axis;
};

// The names that more than a family knows.
namespace axes {
constexpr const char* heads = "heads";
constexpr const char* channels = "channels";
constexpr const char* experts = "experts";
constexpr const char* expert_channels = "expert_channels";
constexpr const char* shared_channels = "shared_channels";
constexpr const char* vocabulary = "vocabulary";
}  // namespace axes

// `count` units of `unit` indices, one for each index of the axis if there is one. In a stored tensor the
// first is at `offset`, and each is `stride` after the one before.
struct Band {
    AxisId axis = no_axis;
    int64_t count = 1;
    int64_t unit = 1;
    int64_t offset = 0;
    int64_t stride = unit;
};

// One side of a weight, or the width of a value: bands, one after the other.
struct Dimension {
    std::vector<Band> bands;

    int64_t size() const {
        int64_t total = 0;
        for (const Band& band : bands) total += band.count * band.unit;
        return total;
    }
    // The same axis, with that many indices in each unit, and maybe with others between the units.
    Dimension times(int64_t unit, int64_t offset = 0, int64_t stride = 0) const {
        return {{{bands[0].axis, bands[0].count, unit, offset, stride > 0 ? stride : unit}}};
    }
    // This, and then `next`, in one tensor.
    Dimension then(const Dimension& next) const {
        Dimension joined = *this;
        for (const Band& band : next.bands) joined.bands.emplace_back(band).offset += size();
        return joined;
    }
};

// A side that every rank has all of.
inline Dimension whole(int64_t size, int64_t offset = 0) {
    return {{{no_axis, 1, size, offset}}};
}

}  // namespace inspan
