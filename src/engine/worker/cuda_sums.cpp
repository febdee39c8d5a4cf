#include "engine/worker/cuda_sums.h"

#include "backend/cuda/link_trial.h"

namespace inspan {
namespace {

using cuda::Links;
using cuda::LinkTrial;

class CudaTester {
public:
    CudaTester(const PathTrial& trial, const cuda::Gpu& gpu, Links& links)
        : trial_(trial), links_(links), jury_(trial), sums_(gpu, links, trial.member()) {}

    bool connect() {
        // Well within the watchdog's, which would restart the worker.
        links_.set_deadline(trial_.deadline_s / 3);
        const bool is_near = !trial_.spans_hosts() && trial_.stage.size() <= cuda::most_members;
        const bool connected = is_near && (try_path(Links::Path::peer_memory, peer_memory_path) ||
                                           try_path(Links::Path::host_memory, host_memory_path));
        // Between two GPUs the copy engines already move each byte once, and NCCL would only take memory.
        const bool could_gain = !connected || trial_.stage.size() > 2;
        return (jury_.may_try_nccl(could_gain && has_large_sums() && trial_.wire != Wire::q8) &&
                try_nccl()) ||
               connected;
    }

private:
    bool has_large_sums() const { return links_.sizes().term_bytes(0) > 0; }

    bool try_path(Links::Path path, const char* name) {
        if (!trial_.allows(name)) return false;
        const auto is_right = [&] {
            const bool in_kernel = sums_.is_right(LinkTrial::Sum::in_kernel);
            return (!has_large_sums() || sums_.is_right(LinkTrial::Sum::large)) && in_kernel;
        };
        if (jury_.all_agree(links_.connect(path)) && jury_.passes(name, is_right)) return true;
        links_.disconnect();
        return false;
    }

    float large_sum_s() {
        constexpr auto large = LinkTrial::Sum::large;
        return jury_.summed({static_cast<float>(sums_.seconds(large, sums_.most_rows(large)))})[0];
    }

    bool try_nccl() {
        const float copies_s = links_.has_mailboxes() ? large_sum_s() : INFINITY;
        float nccl_s = 0;
        std::shared_ptr<Nccl> nccl;
        const auto is_right = [&] {
            links_.use_nccl(nccl = jury_.start_nccl());
            const bool right = sums_.is_right(LinkTrial::Sum::large);
            nccl_s = large_sum_s();
            return right;
        };
        const bool passed = jury_.passes(nccl_path, is_right);
        if (passed && nccl_s < copies_s) return true;
        if (passed) nccl->close();
        links_.use_nccl(nullptr);
        return false;
    }

    const PathTrial& trial_;
    Links& links_;
    Jury jury_;
    LinkTrial sums_;
};

}  // namespace

std::unique_ptr<Links> connect_gpus(const PathTrial& trial, const cuda::Gpu& gpu, Endpoint& endpoint,
                                    const ModelSpec& spec, const Plan& plan) {
    if (plan.tp() == 1) return nullptr;
    auto links = std::make_unique<Links>(gpu, endpoint, trial.stage, cuda::LinkSizes(spec, plan),
                                         plan.stage_of(trial.rank).parts(axes::experts));
    return CudaTester(trial, gpu, *links).connect() ? std::move(links) : nullptr;
}

}  // namespace inspan
