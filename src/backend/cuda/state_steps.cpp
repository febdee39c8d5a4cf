#include "backend/cuda/state_steps.h"

namespace inspan::cuda {

std::vector<StateStep> state_steps(std::span<const Run> runs) {
    std::vector<StateStep> steps;
    size_t chains = 0;
    const Run* previous = nullptr;
    for (const Run& run : runs) {
        if (run.tokens == 0) continue;
        const int first = static_cast<int>(steps.size());
        steps.resize(first + run.tokens, {.to = -1});
        steps.back().to = run.state_to;
        const bool follows = previous != nullptr && previous->request == run.request &&
                             previous->first_cell == run.first_cell &&
                             previous->position + previous->tokens == run.position;
        if (!follows) steps[chains++].chain = {first, 0, run.position == 0 ? -1 : run.state_from};
        steps[chains - 1].chain.tokens += static_cast<int>(run.tokens);
        previous = &run;
    }
    return steps;
}

}  // namespace inspan::cuda
