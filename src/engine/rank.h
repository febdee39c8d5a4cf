// One rank: takes a step through its executor, exchanging with the other ranks on the way.
#pragma once

#include <memory>

#include "backend/cuda/links.h"
#include "backend/executor.h"
#include "backend/ggml/device_reducer.h"
#include "comm/all_to_all.h"
#include "comm/group.h"
#include "engine/overlap.h"
#include "engine/path_trial.h"
#include "engine/protocol.h"
#include "engine/step_sampler.h"
#include "sharding/batch_part.h"

namespace inspan {

class Rank {
public:
    Rank(const ModelFile& model, const Plan& plan, int index, Device device, Mailboxes& mailboxes,
         bool traces);

    // These two belong on the rank's own thread. `backend` is null unless the device runs on ggml, and
    // `reducer` if that offers none. A GPU waits for another for at most `deadline_s`.
    void load(const PathTrial& trial, ggml_backend_t backend, DeviceReducer* reducer, double deadline_s);
    // Only the first rank of the last stage, which samples, has a result.
    std::optional<StepResult> run(const Step& step);

    const Device& device() const { return device_; }
    const Heartbeat& heartbeat() const { return heartbeat_; }
    // Whether it is at work, as opposed to idle or waiting for another rank.
    bool is_working() const { return busy_ && !endpoint_.is_waiting() && !second_endpoint_.is_waiting(); }
    const Timeline& timeline() const { return timeline_; }
    RankReport report() const;

private:
    // Both return the executors that have the rows of the program's result.
    std::vector<Executor*> run_whole(const Step& step);
    std::vector<Executor*> run_in_halves(const Step& step);
    StepSampler::Outcome sample(const Step& step, std::span<Executor* const> executors);
    void pass_on(std::span<Executor* const> executors);
    void take_input(const Batch& batch, std::span<float> rows);
    void reduce(const Operand& operand);
    void transfer(const Transfer& transfer);

    const ModelFile& model_;
    const Plan& plan_;
    const Device device_;
    const RankProgram program_;
    const Range stage_ranks_;
    Endpoint endpoint_;
    Endpoint second_endpoint_;
    Group group_;
    AllToAll all_to_all_;
    StepSampler sampler_;
    Heartbeat heartbeat_;
    std::optional<cuda::Gpu> gpu_;
    std::unique_ptr<cuda::Links> links_;
    std::unique_ptr<Executor> executor_;
    BatchPart part_;  // of the step under way
    std::atomic<bool> busy_ = false;
    std::optional<Overlap> overlap_;
    std::vector<float> joined_;  // the rows of both halves of a step
    Timeline timeline_;
};

}  // namespace inspan
