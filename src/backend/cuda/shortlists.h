// Brings to the host what a step's draws need: a few candidates where the device can choose them, and
// otherwise the row of logits.
#pragma once

#include "backend/cuda/gpu.h"
#include "text/sampler.h"

namespace inspan::cuda {

class Shortlists {
public:
    // The two are memory on the device.
    Shortlists(const Gpu& gpu, Range vocabulary, const Memory& candidates, const Memory& adjustments);

    // Describes each draw to the device. Rows beyond the draws come back whole.
    void begin(std::span<const Draw> draws, int64_t rows, std::span<Shortlist> described);
    // The part that is the same for all steps of up to `rows` outputs, and so can be captured.
    void find(float* logits, const Shortlist* described, const int* count, int64_t rows) const;
    // The rest, after a `find` for `found_rows`.
    void download(const float* logits, float* on_host, int64_t found_rows) const;

    // Once the stream has ended. Empty for a row that came back whole.
    std::vector<TokenLogit> of(int64_t row) const;

private:
    // With its padding, a captured step brings back at most 1 KiB for each token.
    static constexpr int64_t usual_size = 64;

    Shortlist describe(const Draw& draw);

    const Gpu& gpu_;
    const Range vocabulary_;
    const Memory& candidates_;
    const Memory& adjustments_;
    const Memory host_candidates_;
    const Memory host_adjustments_;
    std::vector<Shortlist> lists_;
    int used_candidates_ = 0;
    int used_adjustments_ = 0;
};

}  // namespace inspan::cuda
