#include "grid.h"

#include <numeric>
#include <utility>

namespace inspan::emulator {
namespace {

// As on a GPU, later blocks do not start while this many wait.
constexpr size_t most_resident_blocks = 128;

thread_local std::vector<std::shared_ptr<Block>> spare_blocks;

class GridRun {
public:
    explicit GridRun(Launch launch)
        : launch_(std::make_shared<Launch>(std::move(launch))),
          blocks_(uint64_t{launch_->grid.x} * launch_->grid.y * launch_->grid.z) {}

    Progress operator()(Random& random) {
        if (started_ == 0) choose_order(random);
        has_signalled_ = false;
        for (auto& block : std::exchange(waiting_, {})) run(std::move(block));
        while (started_ < blocks_ && waiting_.size() < most_resident_blocks) run(start_next(random));
        return {waiting_.empty(), has_signalled_};
    }

private:
    // A step that shares no factor with the count visits every block.
    void choose_order(Random& random) {
        next_ = random.next() % blocks_;
        step_ = random.next() % blocks_;
        while (std::gcd(step_, blocks_) != 1) ++step_;
    }

    std::shared_ptr<Block> start_next(Random& random) {
        if (spare_blocks.empty()) spare_blocks.push_back(std::make_shared<Block>());
        std::shared_ptr<Block> block = std::move(spare_blocks.back());
        spare_blocks.pop_back();
        const Index grid = launch_->grid;
        const Index index{static_cast<unsigned>(next_ % grid.x),
                          static_cast<unsigned>(next_ / grid.x % grid.y),
                          static_cast<unsigned>(next_ / grid.x / grid.y)};
        block->start(*launch_, index, random.next());
        next_ = (next_ + step_) % blocks_;
        ++started_;
        return block;
    }

    void run(std::shared_ptr<Block> block) {
        const bool is_finished = block->run();
        has_signalled_ |= std::exchange(block->wrote_flag, false);
        (is_finished ? spare_blocks : waiting_).push_back(std::move(block));
    }

    std::shared_ptr<const Launch> launch_;
    uint64_t blocks_;
    uint64_t started_ = 0, next_ = 0, step_ = 0;
    std::vector<std::shared_ptr<Block>> waiting_;
    bool has_signalled_ = false;
};

}  // namespace

Work kernel_work(Launch launch) {
    std::string name = launch.name;
    return {GridRun(std::move(launch)), std::move(name)};
}

}  // namespace inspan::emulator
