// Times sums between GPUs on each path, with a thread for each member as in a worker.
#include <barrier>
#include <thread>

#include "backend/cuda/link_trial.h"
#include "base/log.h"
#include "base/strings.h"
#include "cuda_kernels.h"

namespace inspan::cuda {
namespace {

using Sum = LinkTrial::Sum;

struct SumPath {
    const char* name;
    Links::Path path;
    bool by_nccl;  // for large sums
};

constexpr std::array sum_paths{SumPath{"peer memory", Links::Path::peer_memory, false},
                               SumPath{"host memory", Links::Path::host_memory, false},
                               SumPath{"NCCL", Links::Path::host_memory, true}};
constexpr int large_rows = 2 * most_captured_rows;

class SumTimer {
public:
    SumTimer(std::vector<GpuInfo> gpus, bool small)
        : gpus_(std::move(gpus)),
          small_(small),
          in_kernel_rows_(small ? std::vector{1} : std::vector{1, 8, 32, 64}),
          mailboxes_(members()),
          barrier_(members()) {
        // NCCL refuses two members on one card.
        if (gpus_[0].ordinal != gpus_[1].ordinal && Nccl::is_installed()) nccl_id_ = Nccl::make_id();
        for (const int rows : in_kernel_rows_) table_[0].push_back(counted(rows, "row"));
        table_[0].push_back(counted(large_rows, "row") + ", large");
    }

    bool run() {
        std::vector<std::jthread> threads(members());
        for (int member = 0; member < members(); ++member)
            threads[member] = std::jthread([this, member] { run_member(member); });
        threads.clear();
        const bool one_card = gpus_[0].ordinal == gpus_[1].ordinal;
        show(fmt::format("Sums of rows of {} among {} {}: microseconds", width(), members(),
                         one_card ? "streams of one GPU" : "GPUs"),
             table_);
        return all_right_;
    }

private:
    int members() const { return static_cast<int>(gpus_.size()); }
    int width() const { return small_ ? 64 : 8192; }

    bool all_agree(bool own) {
        if (!own) ++objections_;
        barrier_.arrive_and_wait();
        const bool agreed = objections_ == 0;
        barrier_.arrive_and_wait();
        if (!own) --objections_;
        barrier_.arrive_and_wait();
        return agreed;
    }

    LinkSizes sizes_for(Wire wire) const {
        return {ModelSpec{.width = width()},
                {.stages = {{.shards = std::vector<Shard>(members())}},
                 .capacity = {.batch_tokens = large_rows},
                 .wire = wire}};
    }

    void run_member(int member) {
        try {
            const Gpu gpu(gpus_[member]);
            Endpoint endpoint(mailboxes_, member);
            std::shared_ptr<Nccl> nccl;
            for (const auto& [name, path, by_nccl] : sum_paths) {
                if (by_nccl && !nccl_id_) continue;
                if (by_nccl) nccl = std::make_shared<Nccl>(*nccl_id_, member, members());
                for (const Wire wire : {Wire::f32, Wire::bf16, Wire::q8}) {
                    if (by_nccl && wire == Wire::q8) continue;
                    Links links(gpu, endpoint, {0, members()}, sizes_for(wire),
                                std::vector<Range>(members()));
                    LinkTrial trial(gpu, links, member);
                    links.set_deadline(5);
                    links.use_nccl(nccl);
                    std::vector<std::string> row = all_agree(links.connect(path))
                                                       ? measure(trial, by_nccl)
                                                       : std::vector<std::string>{"not offered"};
                    links.disconnect();
                    row.insert(row.begin(), fmt::format("{}, {}", name, wire_name(wire)));
                    if (member == 0) table_.push_back(row);
                }
            }
        } catch (const std::exception& error) {
            // The other members would wait for this one for ever.
            note("error: {}", error.what());
            std::_Exit(1);
        }
    }

    std::vector<std::string> measure(LinkTrial& trial, bool only_large) {
        if (!all_agree(trial.is_right(Sum::in_kernel)) || !all_agree(trial.is_right(Sum::large))) {
            all_right_ = false;
            return {"wrong or late"};
        }
        const auto median = [&](Sum kind, int64_t rows) {
            std::vector<double> times(small_ ? 1 : 9);
            for (double& time : times) {
                barrier_.arrive_and_wait();
                time = trial.seconds(kind, rows);
            }
            std::ranges::sort(times);
            return format_figure(1e6 * times[times.size() / 2]);
        };
        std::vector<std::string> cells;
        cells.reserve(in_kernel_rows_.size() + 1);
        for (const int rows : in_kernel_rows_)
            cells.push_back(only_large ? "-" : median(Sum::in_kernel, rows));
        cells.push_back(median(Sum::large, large_rows));
        return cells;
    }

    const std::vector<GpuInfo> gpus_;
    const bool small_;
    const std::vector<int> in_kernel_rows_;
    std::optional<Nccl::Id> nccl_id_;
    Mailboxes mailboxes_;
    std::barrier<> barrier_;
    std::atomic<int> objections_ = 0;
    std::atomic<bool> all_right_ = true;
    Table table_{{"path, wire"}};
};

}  // namespace

bool time_sums(std::vector<GpuInfo> gpus, bool small) {
    gpus.resize(std::clamp<size_t>(gpus.size(), 2, most_members), GpuInfo(gpus.front()));
    return SumTimer(std::move(gpus), small).run();
}

}  // namespace inspan::cuda
