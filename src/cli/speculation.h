// The options for speculative decoding, which run and serve share.
#pragma once

#include "cli/options.h"
#include "engine/front/drafter.h"

namespace inspan {

struct Speculation {
    bool lookup = false;
    std::string draft;
    std::string draft_device;
    int64_t tokens = 4;

    Drafting drafting() const { return {lookup || !draft.empty() ? tokens : 0, !draft.empty()}; }
    // Makes room for draft tokens in `placement`, and loads the draft model if there is one.
    std::unique_ptr<Drafter> prepare(const ModelFile& target, Placement& placement) const;
};

void add_speculation_options(Command& command, Speculation& speculation);

}  // namespace inspan
