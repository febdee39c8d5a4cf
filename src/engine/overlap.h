// Runs a step as two halves that take turns, so that each half's all-reduce travels while the other computes.
#pragma once

#include "backend/executor.h"
#include "comm/group.h"
#include "engine/step.h"
#include "engine/timeline.h"

namespace inspan {

class Overlap {
public:
    // The first half uses the rank's own executor and group.
    Overlap(const RankProgram& program, Executor& executor, Group& group, Endpoint& second_endpoint,
            Range stage, Wire wire, Timeline& timeline);

    // `hidden` has a row for each token. Returns the halves' executors, whose host memory has the program's
    // result.
    std::vector<Executor*> run(const Step& step, std::span<const float> hidden);

    Bytes sent_on_device() const { return second_stream_->sent_on_device(); }

private:
    struct Half {
        Executor& executor;
        Group& group;
        Batch batch;
        std::optional<Operand> unsummed;
    };

    void start_sum(Half& half);
    void finish_sum(Half& half);

    const RankProgram& program_;
    Timeline& timeline_;
    std::unique_ptr<Executor> second_stream_;
    Group second_group_;
    std::array<Half, 2> halves_;
};

}  // namespace inspan
