#include "cli/speculation.h"

#include "hub/locate.h"

namespace inspan {

std::unique_ptr<Drafter> Speculation::prepare(const ModelFile& target, Placement& placement) const {
    if (lookup && !draft.empty()) throw bad_input("give --lookup or --draft, not both");
    if (draft.empty() && !draft_device.empty()) throw bad_input("--draft-device needs --draft");
    Demand& demand = placement.demand;
    demand.draft_tokens = drafting().tokens;
    if (drafting().tokens > 0)
        demand.outputs = std::max(demand.outputs, (1 + tokens) * std::max(demand.dp, 1));
    if (draft.empty()) return nullptr;
    return std::make_unique<Drafter>(locate_model(parse_model_name(draft)), target, placement, draft_device);
}

void add_speculation_options(Command& command, Speculation& speculation) {
    command.heading("Speculation (several tokens in a step; the answer is the same)");
    command.flag("--lookup", speculation.lookup, "Draft tokens from earlier text");
    command.text("--draft", "MODEL", speculation.draft,
                 "Draft them with a small model that has the same tokenizer");
    command.text("--draft-device", "NAME", speculation.draft_device,
                 "Where that runs, on this host (default: the first GPU in use, else the CPU)");
    command.number("--draft-tokens,--guesses", speculation.tokens, 1, 15,
                   "The most draft tokens in a step (default: 4)");
}

}  // namespace inspan
