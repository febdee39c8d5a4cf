#include "backend/ggml/executor.h"

#include <list>

#include "backend/ggml/held_experts.h"
#include "backend/ggml/step_graphs.h"
#include "base/error.h"
#include "base/log.h"
#include "kernels/wire_codec.h"

namespace inspan {
namespace {

// The floats of the largest operand that passes through the host, apart from the routes.
int64_t exchanged_values(const RankProgram& program) {
    const auto sizes = program.value_sizes();
    return std::max(sizes[static_cast<size_t>(Value::hidden)], sizes[static_cast<size_t>(Value::logits)]);
}

class GpuExecutor final : public Executor {
public:
    GpuExecutor(const Assignment& assignment, ggml_backend_t backend, GgmlSums sums,
                std::pair<int, int> stage, std::shared_ptr<const GpuMemory> memory)
        : assignment_(assignment),
          program_(assignment.program),
          backend_(backend),
          sums_(std::move(sums)),
          stage_(stage),
          memory_(std::move(memory)),
          routes_offset_(exchanged_values(program_)),
          pinned_(allocate_pinned(
              backend, Bytes{sizeof(float)} *
                           (routes_offset_ + program_.value_sizes()[static_cast<size_t>(Value::routes)]))) {
        const ModelConfig& config = assignment.model.spec().config;
        if (sums_.narrows)
            narrowed_ =
                allocate_pinned(backend, wire_bytes(Wire::bf16, program_.max_rows(Rows::all) * config.width));
        if (program_.experts.size() < config.experts.count)
            held_experts_.emplace(program_, *memory_, backend_, config.width);
    }

    // Builds the largest step once, so that what the device cannot run is refused before any request.
    void check_graphs() const {
        const Capacity& capacity = program_.capacity;
        const int64_t tokens = std::min(capacity.batch_tokens, capacity.context);
        const Batch largest{
            std::vector<Token>(tokens),
            {{.position = capacity.context - tokens, .tokens = tokens, .wants_logits = true}}};
        if (!StepGraphs(assignment_, *memory_, backend_, largest, {tokens, 1, 0, 1}, narrows())
                 .uses_flash_attention()) {
            note("{} has no fused attention for this model, so a slower form is used",
                 ggml_backend_name(backend_));
        }
    }

    // On a stream of its own, so that its copies pass while this one's kernels run.
    std::unique_ptr<Executor> second_stream() override {
        ggml_backend_ptr backend(ggml_backend_dev_init(ggml_backend_get_device(backend_), nullptr));
        if (!backend) throw failure("cannot open a second stream on {}", ggml_backend_name(backend_));
        auto other = std::make_unique<GpuExecutor>(assignment_, backend.get(), sums_, stage_, memory_);
        other->own_backend_ = std::move(backend);
        return other;
    }

    bool is_asynchronous() const override { return true; }
    void wait() override { ggml_backend_synchronize(backend_); }

    void run(size_t segment) override {
        const std::vector<Op>& ops = program_.segments[segment].ops;
        if (!held_experts_ || ops.empty() || ops[0].kind != Op::Kind::experts) {
            compute(backend_, cached_.front().graph(segment));
        } else if (const Op& op = ops[0]; rows()[op.input.rows] > 0) {
            const Operand routes = program_.routes(op.input.rows);
            if (routes.rows != Rows::received) download(routes);
            held_experts_->run(op, host(routes), home(op.input), home(op.output));
        }
        ++assignment_.heartbeat.beats;
    }

    std::span<float> host(const Operand& operand) override {
        return {static_cast<float*>(ggml_backend_buffer_get_base(pinned_.get())) +
                    (operand.value == Value::routes ? routes_offset_ : 0),
                static_cast<size_t>(rows()[operand.rows] * operand.width)};
    }

    void upload(const Operand& operand) override {
        const std::span<float> values = host(operand);
        if (values.empty()) return;
        const std::span<std::byte> bytes = on_link(operand);
        if (is_narrowed(operand)) kernels::encode(Wire::bf16, values, bytes.data());
        ggml_backend_tensor_set_async(backend_, home(operand), bytes.data(), 0, bytes.size());
    }

    void download(const Operand& operand) override {
        const std::span<std::byte> bytes = on_link(operand);
        if (!bytes.empty())
            ggml_backend_tensor_get_async(backend_, home(operand), bytes.data(), 0, bytes.size());
        ggml_backend_synchronize(backend_);
        if (is_narrowed(operand)) kernels::decode(Wire::bf16, bytes.data(), host(operand), false);
    }

    bool reduce_on_device(const Operand& operand) override {
        const DeviceSum& sum = context().is_half ? sums_.of_halves : sums_.of_steps;
        if (!sum || !sum(backend_, home(operand))) return false;
        sent_on_device_ += all_reduce_sent_bytes(is_narrowed(operand) ? Wire::bf16 : Wire::f32,
                                                 ggml_nelements(home(operand)), stage_.second, stage_.first);
        return true;
    }

private:
    static constexpr size_t most_cached = 16;

    void start(const Batch& batch) override {
        for (const CellCopy& copy : batch.copies) memory_->copy_cells(backend_, copy);
        const std::vector<RunShape> shape = shape_of(batch);
        const auto fits = [&](const StepGraphs& graphs) {
            return graphs.shape() == shape && graphs.rows().gathered == rows().gathered;
        };
        if (const auto found = std::ranges::find_if(cached_, fits); found != cached_.end()) {
            cached_.splice(cached_.begin(), cached_, found);
        } else {
            // Decode shapes are small and recur, one for each step in a pipeline. Prefill shapes are large.
            cached_.remove_if([](const StepGraphs& graphs) {
                return std::ranges::any_of(graphs.shape(),
                                           [](const RunShape& run) { return run.tokens > 1; });
            });
            if (cached_.size() == most_cached) cached_.pop_back();
            cached_.emplace_front(assignment_, *memory_, backend_, batch, rows(), narrows());
        }
        cached_.front().set_inputs(batch);
    }

    ggml_tensor* home(const Operand& operand) const {
        return operand.rows == Rows::received ? held_experts_->home(operand) : cached_.front().home(operand);
    }

    bool narrows() const { return narrowed_ != nullptr; }
    bool is_narrowed(const Operand& operand) const {
        return rows()[operand.rows] > 0 && home(operand)->type == GGML_TYPE_BF16;
    }

    // The host memory that the device copies the operand to and from.
    std::span<std::byte> on_link(const Operand& operand) {
        if (!is_narrowed(operand)) return std::as_writable_bytes(host(operand));
        return {static_cast<std::byte*>(ggml_backend_buffer_get_base(narrowed_.get())),
                ggml_nbytes(home(operand))};
    }

    ggml_backend_ptr own_backend_;  // a twin's
    const Assignment assignment_;
    const RankProgram& program_;
    ggml_backend_t backend_;
    const GgmlSums sums_;
    const std::pair<int, int> stage_;
    std::shared_ptr<const GpuMemory> memory_;
    const int64_t routes_offset_;
    ggml_backend_buffer_ptr pinned_;
    ggml_backend_buffer_ptr narrowed_;
    std::optional<HeldExperts> held_experts_;
    std::list<StepGraphs> cached_;  // the most recently used first
};

}  // namespace

std::unique_ptr<Executor> make_gpu_executor(const Assignment& assignment, ggml_backend_t backend,
                                            GgmlSums sums, std::pair<int, int> stage) {
    auto executor = std::make_unique<GpuExecutor>(assignment, backend, std::move(sums), stage,
                                                  std::make_shared<GpuMemory>(assignment, backend));
    executor->check_graphs();
    return executor;
}

}  // namespace inspan
