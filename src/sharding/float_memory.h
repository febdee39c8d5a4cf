// The working memory of a rank that holds every value as floats, as the CPU does.
#pragma once

#include "graph/buffers.h"
#include "graph/rank_graph.h"

namespace inspan {

struct FloatMemory {
    explicit FloatMemory(const RankGraph& graph);

    Buffers values;
    // The input of a product, in the kernel's layout.
    Bytes prepared_bytes = 0;
    // For experts, with a row for each visit of a token: that input, and each of the gate's and up's results.
    Bytes grouped_bytes = 0;
    Bytes channel_bytes = 0;

    Bytes bytes() const { return values.bytes() + prepared_bytes + grouped_bytes + 2 * channel_bytes; }
};

inline Bytes activation_bytes(const RankGraph& graph) {
    return graph.activation_sets * FloatMemory(graph).bytes();
}

}  // namespace inspan
