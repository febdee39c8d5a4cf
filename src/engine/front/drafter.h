// A small model that drafts the next tokens of a large one. It runs in a worker of its own on this host.
#pragma once

#include "engine/front/deployment.h"

namespace inspan {

class Drafter {
public:
    // `placement` is the target's. Without a `device`, the draft takes the first GPU of that, or else all
    // cores. Load it before the target, whose plan then allows for the memory that it takes.
    Drafter(const Path& path, const ModelFile& target, const Placement& placement, const std::string& device);

    // Answers every request, each with up to its `max_tokens`. It waits only briefly and never throws,
    // since the answers that wait for it can go on without draft tokens. Any thread may call it.
    std::vector<Draft> draft(std::vector<Request> requests);

private:
    void ask(std::vector<Request> requests, std::vector<Draft>& drafts);

    const ModelFile model_;
    const int64_t target_vocabulary_;
    std::mutex mutex_;
    std::optional<Deployment> deployment_;  // empty once its worker has failed
};

}  // namespace inspan
