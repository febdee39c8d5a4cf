// Tries a stage's links on known values, and times them. All members call these together.
#pragma once

#include "backend/cuda/links.h"

namespace inspan::cuda {

class LinkTrial {
public:
    enum class Sum { in_kernel, large };

    LinkTrial(const Gpu& gpu, Links& links, int member);

    // Whether this member got the right sums, in time.
    bool is_right(Sum kind);
    // Of one sum, among several that follow each other with no wait between them, as in a step.
    double seconds(Sum kind, int64_t rows);

    int64_t most_rows(Sum kind) const;

private:
    void issue(Sum kind, int64_t rows, int rounds);
    bool is_right_once(Sum kind, int64_t rows, int round);

    const Gpu& gpu_;
    Links& links_;
    const int member_;
    const int width_;
    const Memory host_;
    const Memory counts_;  // the rows, and the exchanges so far
    const Memory term_;
    const Memory sum_;
};

}  // namespace inspan::cuda
