// What the ranks do in one step and what comes of it, and the bytes in which both go between hosts.
#pragma once

#include "sched/transfer.h"
#include "text/sampler.h"

namespace inspan {

struct Step {
    Batch batch;
    std::vector<Draw> draws;          // one for each run that wants logits
    std::vector<Transfer> transfers;  // before the batch
};

struct StepResult {
    std::vector<Choice> choices;  // one for each draw
};

// For hosts that run the same build. Reading throws if the bytes are cut short or too many.
std::vector<std::byte> to_bytes(const Step& step);
std::vector<std::byte> to_bytes(const StepResult& result);
Step step_from_bytes(std::span<const std::byte> bytes);
StepResult result_from_bytes(std::span<const std::byte> bytes);

}  // namespace inspan
