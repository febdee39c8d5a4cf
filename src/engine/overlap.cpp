#include "engine/overlap.h"

#include "sharding/batch_part.h"

namespace inspan {

Overlap::Overlap(const RankProgram& program, Executor& executor, Group& group, Endpoint& second_endpoint,
                 Range stage, Wire wire, Timeline& timeline)
    : program_(program),
      timeline_(timeline),
      second_stream_(executor.second_stream()),
      second_group_(second_endpoint, stage, wire),
      halves_{{{executor, group}, {*second_stream_, second_group_}}} {}

void Overlap::start_sum(Half& half) {
    if (half.unsummed && half.executor.reduce_on_device(*half.unsummed)) half.unsummed.reset();
    if (!half.unsummed) return;
    half.executor.download(*half.unsummed);
    half.group.start_sum(half.executor.host(*half.unsummed));
}

void Overlap::finish_sum(Half& half) {
    if (!half.unsummed) return;
    half.group.finish_sum(half.executor.host(*half.unsummed));
    half.executor.upload(*half.unsummed);
    half.unsummed.reset();
}

std::vector<Executor*> Overlap::run(const Step& step, std::span<const float> hidden) {
    const Batch& batch = step.batch;
    std::span<const Draw> draws = step.draws;
    std::tie(halves_[0].batch, halves_[1].batch) = halves_of(batch);
    const Operand input{Value::hidden, std::ssize(hidden) / std::ssize(batch.tokens)};
    for (Half& half : halves_) {
        const int64_t outputs = half.batch.outputs();
        half.executor.begin(half.batch, outputs, {.draws = draws.first(outputs), .is_half = true});
        draws = draws.subspan(outputs);
        const std::span<float> rows = half.executor.host(input);
        std::copy_n(hidden.begin(), rows.size(), rows.begin());
        hidden = hidden.subspan(rows.size());
        half.executor.upload(input);
    }
    // With a stream for each half, a GPU computes while this thread sums for the other. Otherwise a half
    // sends first, and its sum travels during the other's turn. Either way a half's keys are in the cache
    // before the other half's attention starts.
    const bool asynchronous = second_stream_->is_asynchronous();
    for (size_t turn = 0; turn < 2 * program_.segments.size(); ++turn) {
        Half& own = halves_[turn % 2];
        Half& other = halves_[1 - turn % 2];
        own.executor.run(turn / 2);
        const std::optional<Operand>& reduced = program_.segments[turn / 2].reduced;
        if (reduced && own.executor.rows()[reduced->rows] > 0) own.unsummed = reduced;
        timeline_.charge(Account::computing);
        start_sum(asynchronous ? other : own);
        finish_sum(other);
        timeline_.charge(Account::communicating);
        own.executor.wait();
    }
    for (Half& half : halves_) half.executor.download(program_.result);
    return {&halves_[0].executor, second_stream_.get()};
}

}  // namespace inspan
