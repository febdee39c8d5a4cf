#include "cli/cpu_reference.h"

#include <cmath>

#include "backend/cpu/executor.h"
#include "backend/ggml/devices.h"
#include "backend/routing.h"
#include "base/error.h"
#include "base/interrupt.h"
#include "sharding/partition.h"

namespace inspan {
namespace {

// A segment ends after each choice of experts, while the router's logits can still be read.
RankProgram pausing_at_routers(RankProgram program) {
    std::vector<Segment> segments(1);
    for (const Segment& segment : program.segments) {
        for (const Op& op : segment.ops) {
            segments.back().ops.push_back(op);
            if (op.kind == Op::Kind::route) segments.emplace_back();
        }
    }
    program.segments = std::move(segments);
    return program;
}

class ReferenceRun {
public:
    ReferenceRun(const ModelFile& model, const RankProgram& program, int threads)
        : model_(model),
          program_(program),
          executor_(make_cpu_executor({model, program, heartbeat_}, threads)) {}

    ReferenceLogits run(std::span<const Token> tokens, int64_t rows) {
        ReferenceLogits reference;
        const int64_t prompt_tokens = std::ssize(tokens) - rows + 1;
        for (int64_t done = 0; done < std::ssize(tokens);) {
            const int64_t count =
                std::clamp<int64_t>(prompt_tokens - done, 1, program_.capacity.batch_tokens);
            const std::span<const Token> part = tokens.subspan(done, count);
            const Run run{.position = done, .tokens = count, .wants_logits = done + count >= prompt_tokens};
            step({{part.begin(), part.end()}, {run}}, reference);
            done += count;
        }
        return reference;
    }

private:
    void step(const Batch& batch, ReferenceLogits& reference) {
        const Operand hidden{Value::hidden, model_.spec().config.width};
        executor_->begin(batch);
        model_.read_embeddings(batch.tokens, executor_->host(hidden));
        double margin = INFINITY;
        for (size_t i = 0; i < program_.segments.size(); ++i) {
            check_interrupt();
            executor_->run(i);
            const Op& last = program_.segments[i].ops.back();
            if (last.kind == Op::Kind::route && batch.outputs() > 0)
                margin = std::min(margin, margin_of_last_token(last));
        }
        if (batch.outputs() == 0) return;
        const std::span<const float> logits = executor_->host(program_.result);
        reference.rows.emplace_back(logits.begin(), logits.end());
        reference.margins.push_back(margin);
    }

    double margin_of_last_token(const Op& route) const {
        const ExpertConfig& experts = model_.spec().config.experts;
        std::vector<float> bias(experts.count);
        if (route.index >= 0) model_.read_floats(program_.slices[route.index].tensor, 0, bias);
        return routing_margin(experts, executor_->host(route.input).last(experts.count).data(), bias.data());
    }

    const ModelFile& model_;
    const RankProgram& program_;
    Heartbeat heartbeat_;
    const std::unique_ptr<Executor> executor_;
};

}  // namespace

std::vector<ReferenceLogits> cpu_reference(const ModelFile& model,
                                           std::span<const std::vector<Token>> sequences, int64_t rows,
                                           ggml_type cache_type) {
    const int64_t longest = std::ssize(std::ranges::max(sequences, {}, &std::vector<Token>::size));
    const Plan plan{partition(model.spec(), 1, std::vector{1.0}),
                    {.context = longest, .cache_type = cache_type}};
    const RankProgram program = pausing_at_routers(lower(model.spec(), plan, 0));
    const Device cpu = find_devices("cpu", 1, 0).front();
    if (program.weight_bytes() + program.kv_bytes() + program.activation_bytes() > cpu.free_bytes) {
        throw does_not_fit(
            "the reference needs the whole model ({}) in this machine's memory; check a smaller one",
            format_bytes(model.spec().bytes()));
    }
    ReferenceRun unsharded(model, program, cpu.threads);
    std::vector<ReferenceLogits> references;
    for (const std::vector<Token>& tokens : sequences) references.push_back(unsharded.run(tokens, rows));
    return references;
}

}  // namespace inspan
