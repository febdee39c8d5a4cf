#include "backend/cuda/link_trial.h"

#include <cmath>

#include "base/mix.h"

namespace inspan::cuda {
namespace {

// From 0.5 to 1, and different at every place and in every round, so that no stale or shifted term passes.
float known_value(int member, int round, int64_t index) {
    return 0.5F + static_cast<float>(mix_bits(mix_bits(256 * round + member) + index) >> 48) * 0x1p-17F;
}

}  // namespace

LinkTrial::LinkTrial(const Gpu& gpu, Links& links, int member)
    : gpu_(gpu),
      links_(links),
      member_(member),
      width_(links.sizes().width),
      host_(Memory::Kind::shared, 4 * (most_rows(Sum::large) * width_ + 2), "a test of the sums"),
      counts_(Memory::Kind::device, 8, "a test of the sums"),
      term_(Memory::Kind::device, host_.size(), "a test of the sums"),
      sum_(Memory::Kind::device, host_.size(), "a test of the sums") {}

int64_t LinkTrial::most_rows(Sum kind) const {
    return std::min(links_.sizes().batch_rows, kind == Sum::large ? 2 * most_captured_rows : 2);
}

void LinkTrial::issue(Sum kind, int64_t rows, int rounds) {
    const uint32_t start = links_.exchanges();
    uint32_t* counts = host_.at<uint32_t>(host_.size() - 8);
    counts[0] = rows;
    counts[1] = start;
    gpu_.stream().copy(counts_.at(), counts, 8);
    for (int round = 0; round < rounds; ++round) {
        AddNorm launch{.updated = sum_.at<float>(), .rows = counts_.at<int>(), .width = width_};
        if (kind == Sum::in_kernel) {
            launch.term = {term_.at<float>()};
            launch.exchange = links_.next_exchange(counts_.at<uint32_t>(4), start, rows);
            launch.sends = 1;
        } else {
            links_.start_sum(0, {term_.at<float>()}, launch.rows, rows);
            launch.exchange = links_.finish_sum(0);
        }
        gpu_.add_norm(launch, rows);
    }
}

// Sums of floats are exact here. In a narrow format each term, and each of NCCL's additions, may be off by
// its last bit.
bool LinkTrial::is_right_once(Sum kind, int64_t rows, int round) {
    const int members = links_.sizes().members;
    const float tolerance =
        links_.sizes().value_bytes(rows) == 4 ? 0 : members * (2 + std::log2(members)) / 256;
    const std::span values(host_.at<float>(), rows * width_);
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = known_value(member_, round, i);
    gpu_.stream().copy(term_.at(), values.data(), Bytes(values.size_bytes()));
    issue(kind, rows, 1);
    gpu_.stream().copy(values.data(), sum_.at(), Bytes(values.size_bytes()));
    gpu_.stream().wait();
    bool right = true;
    for (int64_t i = 0; i < std::ssize(values); ++i) {
        float expected = 0;
        for (int member = 0; member < members; ++member) expected += known_value(member, round, i);
        right = right && std::abs(values[i] - expected) <= tolerance;
    }
    return right;
}

// Three rounds use both slots, and one of them again. The last has as many waiting blocks as any step: where
// ranks share a small card, one rank's may fill it, and then wait for blocks that cannot start.
bool LinkTrial::is_right(Sum kind) {
    const int64_t rows = most_rows(kind);
    const int64_t full_grid = std::min<int64_t>(links_.sizes().batch_rows, most_waiting_blocks);
    bool right = true;
    for (int round = 0; const int64_t count : {rows, rows, std::max(rows, full_grid)})
        right = is_right_once(kind, count, round++) && right;
    return right && !links_.late_rank();
}

double LinkTrial::seconds(Sum kind, int64_t rows) {
    const int rounds = kind == Sum::large ? 4 : 64;
    const Stopwatch elapsed;
    issue(kind, rows, rounds);
    gpu_.stream().wait();
    return elapsed.seconds() / rounds;
}

}  // namespace inspan::cuda
