// What the ranks of a stage need to try out ways of summing, whatever their backend: all must reach the same
// verdicts, and a way that hangs must not be tried again.
#pragma once

#include <string>

#include "backend/nccl.h"
#include "comm/group.h"
#include "engine/protocol.h"

namespace inspan {

constexpr const char* nccl_path = "NCCL";
constexpr const char* backend_path = "the backend's all-reduce";
constexpr const char* peer_memory_path = "peer-to-peer memory";
constexpr const char* host_memory_path = "pinned host memory";

struct PathTrial {
    Mailboxes& mailboxes;
    int rank;
    Range stage;
    std::span<const Device> devices;   // of the stage
    std::vector<std::string> dropped;  // paths that failed in an earlier start
    double deadline_s;
    Announce announce;
    Wire wire = Wire::f32;

    int member() const { return rank - static_cast<int>(stage.begin); }
    bool spans_hosts() const { return mailboxes.spans_hosts(stage); }
    bool allows(const char* path) const { return std::ranges::count(dropped, path) == 0; }
};

// All ranks of the stage make each call together. What they send is not counted as the ranks' own.
class Jury {
public:
    explicit Jury(const PathTrial& trial);

    Group& group() { return group_; }
    std::vector<float> summed(std::vector<float> values);
    bool all_agree(bool own) { return summed({own ? 0.0F : 1.0F})[0] == 0; }

    // Throws if known values come back wrong from a sum through the host.
    void check_host_path();
    // Whether all have NCCL, and a card of their own, which it insists on.
    bool may_try_nccl(bool own);
    // On the calling thread's CUDA device.
    std::shared_ptr<Nccl> start_nccl();
    // Whether `is_right` holds on all ranks. If not, there is a warning.
    bool passes(const char* path, const std::function<bool()>& is_right);

private:
    const PathTrial& trial_;
    Endpoint endpoint_;
    Group group_;
};

// Whole numbers that floats add exactly, and that 16 bits cannot hold: the sum of these members' terms.
std::vector<float> known_terms(Range members, int64_t count);

// For the warning about a path that hung, failed or was wrong.
std::string likely_cause(const std::string& path, bool across_hosts);

}  // namespace inspan
