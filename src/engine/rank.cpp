#include "engine/rank.h"

#include "backend/cpu/executor.h"
#include "backend/cuda/executor.h"
#include "engine/cuda_sums.h"
#include "engine/ggml_sums.h"

namespace inspan {
namespace {

AllToAll::Shape all_to_all_shape(const ModelConfig& config, const Plan& plan, int rank) {
    AllToAll::Shape shape{{}, config.experts.active, config.width, plan.wire};
    for (const Shard& share : plan.stages[rank / plan.tp()].shards) shape.experts.push_back(share.experts);
    return shape;
}

}  // namespace

Rank::Rank(const ModelFile& model, const Plan& plan, int index, Device device, Mailboxes& mailboxes,
           bool traces)
    : model_(model),
      plan_(plan),
      device_(std::move(device)),
      program_(lower(model.spec(), plan, index)),
      stage_ranks_(Range{index, index + 1}.units(plan.tp()).scaled(plan.tp())),
      endpoint_(mailboxes, index),
      second_endpoint_(mailboxes, index, 1),
      group_(endpoint_, stage_ranks_, plan.wire),
      all_to_all_(endpoint_, stage_ranks_.begin, all_to_all_shape(model.spec().config, plan, index)),
      sampler_(endpoint_, plan),
      timeline_(traces) {}

void Rank::load(const PathTrial& trial, ggml_backend_t backend, DeviceReducer* reducer, double deadline_s) {
    if (plan_.tp() > 1) Jury(trial).check_host_path();
    GgmlSums sums = choose_ggml_sums(trial, backend, reducer);
    sums.narrows = sums.narrows && plan_.ep == 1;
    busy_ = true;
    bind_thread(device_);
    const Assignment assignment{model_, program_, heartbeat_};
    if (device_.backend == backends::cuda) {
        gpu_.emplace(cuda::find_gpu(device_.name, device_.id));
        if (std::ranges::count(trial.devices, device_.backend, &Device::backend) == plan_.tp())
            links_ = connect_gpus(trial, *gpu_, endpoint_, model_.spec().config, plan_);
        if (links_) links_->set_deadline(deadline_s);
        executor_ = cuda::make_executor(assignment, *gpu_, links_.get(), trial.member());
    } else if (device_.is_cpu()) {
        executor_ = make_cpu_executor(assignment, device_.threads, device_.processors);
    } else {
        executor_ = make_gpu_executor(assignment, backend, std::move(sums), {trial.member(), plan_.tp()});
    }
    if (plan_.overlap_from > 0)
        overlap_.emplace(program_, *executor_, group_, second_endpoint_, stage_ranks_, plan_.wire, timeline_);
    busy_ = false;
}

RankReport Rank::report() const {
    const Bytes sent_on_device = executor_->sent_on_device() + (overlap_ ? overlap_->sent_on_device() : 0);
    return {device_.label(),
            heartbeat_.loaded,
            program_.kv_bytes(),
            gpu_ ? cuda::working_bytes(model_.spec(), plan_, program_) : program_.activation_bytes(),
            endpoint_.sent_bytes() + second_endpoint_.sent_bytes() + sent_on_device,
            timeline_.total_s(Account::computing),
            timeline_.total_s(Account::communicating),
            timeline_.total_s(Account::waiting),
            device_.backend};
}

std::optional<StepResult> Rank::run(const Step& step) {
    busy_ = true;
    timeline_.start_step();
    const int64_t tokens = std::ssize(step.batch.tokens);
    const bool in_halves = plan_.overlaps(static_cast<double>(tokens)) && !executor_->prefers_whole(tokens);
    const std::vector<Executor*> executors = in_halves ? run_in_halves(step) : run_whole(step);
    StepSampler::Outcome outcome;
    if (stage_ranks_.end == plan_.ranks()) outcome = sample(step, executors);
    timeline_.charge(Account::computing, outcome.waited_s);
    if (stage_ranks_.end < plan_.ranks()) pass_on(executors);
    if (plan_.ranks() > 1) timeline_.charge(Account::communicating);
    busy_ = false;
    return std::move(outcome.result);
}

StepSampler::Outcome Rank::sample(const Step& step, std::span<Executor* const> executors) {
    const Operand& logits = program_.result;
    std::vector<StepSampler::Row> rows;
    for (Executor* executor : executors) {
        for (int64_t row = 0; row < executor->rows()[logits.rows]; ++row)
            rows.push_back(
                {executor->host(logits).subspan(row * logits.width, logits.width), executor->shortlist(row)});
    }
    return sampler_.sample(step, rows);
}

void Rank::pass_on(std::span<Executor* const> executors) {
    std::span<const float> rows = executors.front()->host(program_.result);
    if (executors.size() > 1) {
        std::ranges::copy(executors.back()->host(program_.result),
                          std::ranges::copy(rows, joined_.begin()).out);
        rows = joined_;
    }
    if (!rows.empty()) endpoint_.send_values(endpoint_.rank() + plan_.tp(), plan_.wire, rows);
}

std::vector<Executor*> Rank::run_whole(const Step& step) {
    part_ = part_of(step.batch, plan_, endpoint_.rank() - stage_ranks_.begin);
    executor_->begin(part_.own, step.batch.outputs(), {step.draws, plan_.arenas() > 1 ? &part_ : nullptr});
    if (const Operand hidden{Value::hidden, model_.spec().config.width}; !part_.own.tokens.empty()) {
        take_input(part_.own, executor_->host(hidden));
        executor_->upload(hidden);
    }
    for (size_t i = 0; i < program_.segments.size(); ++i) {
        executor_->run(i);
        const Segment& segment = program_.segments[i];
        if (segment.reduced && executor_->rows()[segment.reduced->rows] > 0) reduce(*segment.reduced);
        if (segment.transfer && !executor_->exchanges_on_device()) transfer(*segment.transfer);
    }
    executor_->download(program_.result);
    return {executor_.get()};
}

std::vector<Executor*> Rank::run_in_halves(const Step& step) {
    joined_.resize(step.batch.tokens.size() * model_.spec().config.width);
    take_input(step.batch, joined_);
    return overlap_->run(step, joined_);
}

void Rank::take_input(const Batch& batch, std::span<float> rows) {
    if (stage_ranks_.begin > 0) {
        timeline_.charge(Account::computing);
        endpoint_.receive_values(endpoint_.rank() - plan_.tp(), plan_.wire, rows);
        return timeline_.charge(Account::waiting);
    }
    model_.read_embeddings(batch.tokens, rows);
}

void Rank::reduce(const Operand& operand) {
    if (executor_->reduce_on_device(operand)) return;
    const std::span<float> values = executor_->host(operand);
    executor_->download(operand);
    timeline_.charge(Account::computing);
    group_.start_sum(values);
    // Decoding is bound by memory, so a wait that is spent fetching weights is mostly won back.
    while (group_.lacks_terms() && executor_->read_ahead()) {
    }
    group_.finish_sum(values);
    executor_->upload(operand);
    timeline_.charge(Account::communicating);
}

void Rank::transfer(const Transfer& transfer) {
    using Kind = Transfer::Kind;
    Executor& executor = *executor_;
    const auto& [kind, own, other] = transfer;
    if (kind == Kind::dispatch) executor.download(program_.routes(own.rows));
    if (kind != Kind::collect) executor.download(kind == Kind::combine ? other : own);
    timeline_.charge(Account::computing);
    switch (kind) {
        case Kind::dispatch:
            all_to_all_.dispatch(executor.host(own), executor.host(program_.routes(own.rows)));
            break;
        case Kind::collect:
            executor.set_received(all_to_all_.await_routes(part_.counts(own.rows)));
            all_to_all_.collect(executor.host(other), executor.host(program_.routes(other.rows)));
            break;
        case Kind::combine: all_to_all_.combine(executor.host(other), executor.host(own)); break;
        case Kind::gather:
            all_to_all_.gather(executor.host(own), part_.output_owners, executor.host(other));
            break;
    }
    if (kind != Kind::dispatch) executor.upload(kind == Kind::combine ? own : other);
    timeline_.charge(Account::communicating);
}

}  // namespace inspan
