#include "backend/cuda/executor.h"

#include "backend/cuda/lowering.h"
#include "backend/cuda/shortlists.h"
#include "base/error.h"

namespace inspan::cuda {
namespace {

bool has_exchange(const Segment& segment) {
    return segment.reduced || segment.transfer;
}

class CudaExecutor final : public Executor {
public:
    CudaExecutor(std::shared_ptr<const Resident> resident, Links* links, int member, int half)
        : workspace_(std::move(resident), half),
          program_(workspace_.resident->assignment.program),
          heartbeat_(workspace_.resident->assignment.heartbeat),
          stream_(workspace_.resident->gpu.stream()),
          links_(links),
          member_(member),
          input_{Value::hidden, workspace_.resident->assignment.model.spec().config.width},
          host_rows_(Memory::Kind::shared, size_of(Buffer::hidden), "activations"),
          host_routes_(Memory::Kind::shared,
                       std::max(size_of(Buffer::routes), size_of(Buffer::received_routes)), "routes"),
          host_logits_(Memory::Kind::pinned, size_of(Buffer::logits), "logits"),
          shortlists_(workspace_.resident->gpu, program_.vocabulary, workspace_.buffer(Buffer::candidates),
                      workspace_.buffer(Buffer::adjustments)) {}

    // One graph for each power of two. Its kernels skip the rows that a step lacks.
    void capture_steps() {
        const bool exchanges = std::ranges::any_of(program_.segments, has_exchange);
        if (exchanges && (links_ == nullptr || !links_->has_mailboxes())) return;
        const int64_t most = std::min(most_captured_rows, program_.capacity.batch_tokens);
        for (int64_t size = 1; size < 2 * most; size *= 2) capture(std::min(size, most));
        stream_.wait();
    }

    // On the same stream, since the halves share their scratch. Only their sums have others.
    std::unique_ptr<Executor> second_stream() override {
        return std::make_unique<CudaExecutor>(workspace_.resident, links_, member_, 1);
    }

    bool prefers_whole(int64_t tokens) const override { return captured_for(tokens) != nullptr; }
    bool exchanges_on_device() const override { return links_ != nullptr; }
    bool reduce_on_device(const Operand& /*operand*/) override { return links_ != nullptr; }

    void run(size_t segment) override {
        if (replayed_ == nullptr) {
            issue(segment);
        } else if (segment == 0) {
            stream_.replay(replayed_->graph);
            if (links_ != nullptr) links_->set_exchanges(links_->exchanges() + replayed_->exchanges);
        }
        count_sent(program_.segments[segment]);
        ++heartbeat_.beats;
    }

    std::span<float> host(const Operand& operand) override {
        const Memory& memory = operand.value == Value::routes   ? host_routes_
                               : operand.value == Value::logits ? host_logits_
                                                                : host_rows_;
        return {memory.at<float>(), static_cast<size_t>(rows()[operand.rows] * operand.width)};
    }

    void upload(const Operand& operand) override {
        if (replayed_ != nullptr) return;
        const auto copy = [&](const Operand& each) {
            stream_.copy(workspace_.floats(each), host(each).data(), Bytes(host(each).size_bytes()));
        };
        if (operand.rows == Rows::received) {
            workspace_.inputs.upload_received(stream_, rows().received);
            copy(program_.routes(operand.rows));
        }
        copy(operand);
        lowering_->take_upload(operand, rows()[operand.rows]);
    }

    void download(const Operand& operand) override {
        const std::span<float> values = host(operand);
        if (operand.value == Value::logits) {
            shortlists_.download(workspace_.floats(operand), values.data(), most_logits());
        } else if (replayed_ == nullptr) {
            stream_.copy(values.data(), workspace_.floats(operand), Bytes(values.size_bytes()));
        }
        links_ != nullptr ? links_->wait() : stream_.wait();
    }

    std::vector<TokenLogit> shortlist(int64_t row) const override { return shortlists_.of(row); }

private:
    struct CapturedStep {
        int64_t tokens;
        Graph graph;
        uint32_t exchanges;
    };

    Bytes size_of(Buffer buffer) const { return workspace_.resident->sizes[static_cast<size_t>(buffer)]; }
    bool has_logits() const { return program_.result.value == Value::logits; }
    uint32_t exchanges() const { return links_ != nullptr ? links_->exchanges() : 0; }

    int64_t most_logits() const {
        const LaunchShape& shape = workspace_.inputs.shape();
        return program_.result.rows == Rows::gathered ? shape.stage_outputs : shape.outputs;
    }

    const CapturedStep* captured_for(int64_t tokens) const {
        const auto found = std::ranges::lower_bound(captured_, tokens, {}, &CapturedStep::tokens);
        return found == captured_.end() ? nullptr : &*found;
    }

    void capture(int64_t tokens) {
        workspace_.inputs.use(workspace_.inputs.captured_shape(tokens));
        const uint32_t before = exchanges();
        const Bytes bytes = 4 * tokens * input_.width;
        Graph graph = stream_.capture([&] {
            lowering_.emplace(workspace_, links_);
            workspace_.inputs.upload(stream_);
            stream_.copy(workspace_.floats(input_), host_rows_.at(), bytes);
            for (size_t segment = 0; segment < program_.segments.size(); ++segment) issue(segment);
            if (!has_logits()) stream_.copy(host_rows_.at(), workspace_.floats(program_.result), bytes);
        });
        captured_.push_back({tokens, std::move(graph), exchanges() - before});
        if (links_ != nullptr) links_->set_exchanges(before);
        ++heartbeat_.beats;
    }

    // The halves of a step share scratch, so each runs from one exchange to the next at a stretch.
    void issue(size_t segment) {
        const bool is_last = segment + 1 == program_.segments.size();
        if (is_last || has_exchange(program_.segments[segment])) lowering_->run_to(segment);
        if (!is_last || !has_logits()) return;
        const StepInputs& inputs = workspace_.inputs;
        shortlists_.find(workspace_.floats(program_.result),
                         inputs.on_device<Shortlist>(inputs.layout().shortlists),
                         lowering_->count_of(program_.result.rows), most_logits());
    }

    void start(const Batch& batch) override {
        for (const CellCopy& copy : batch.copies) workspace_.resident->copy_cells(copy);
        StepInputs& inputs = workspace_.inputs;
        const LaunchShape shape = inputs.exact_shape(batch, context().part);
        replayed_ = context().is_half ? nullptr : captured_for(shape.stage_tokens);
        inputs.use(replayed_ != nullptr ? inputs.captured_shape(replayed_->tokens) : shape);
        inputs.write(batch, context().part, member_, exchanges());
        if (has_logits())
            shortlists_.begin(context().draws, rows()[program_.result.rows], inputs.shortlists());
        if (replayed_ != nullptr) return;
        inputs.upload(stream_);
        lowering_.emplace(workspace_, links_);
    }

    // Routes stay on the device, so a dispatched row counts as if every member had an expert for it.
    void count_sent(const Segment& segment) {
        if (links_ == nullptr || !has_exchange(segment)) return;
        if (segment.transfer && segment.transfer->kind == Transfer::Kind::collect) return;
        const int64_t count = rows()[segment.reduced ? segment.reduced->rows : segment.transfer->own.rows];
        sent_on_device_ += (links_->sizes().members - 1) * count * links_->sizes().row_bytes(count);
    }

    Workspace workspace_;
    const RankProgram& program_;
    Heartbeat& heartbeat_;
    const Stream& stream_;
    Links* const links_;
    const int member_;
    const Operand input_;
    const Memory host_rows_;
    const Memory host_routes_;
    const Memory host_logits_;
    Shortlists shortlists_;
    std::vector<CapturedStep> captured_;
    const CapturedStep* replayed_ = nullptr;  // for the step under way
    std::optional<Lowering> lowering_;
};

}  // namespace

std::string obstacle(const ModelConfig& config) {
    // What the smallest tiles leave room for in the 64 KiB of shared memory that all have.
    constexpr int64_t most_head_size = 768;
    if (config.attended_size() > most_value_size || config.head_size > most_head_size)
        return fmt::format("heads of {} values", config.head_size);
    return "";
}

std::unique_ptr<Executor> make_executor(const Assignment& assignment, const Gpu& gpu, Links* links,
                                        int member) {
    auto executor =
        std::make_unique<CudaExecutor>(std::make_shared<Resident>(assignment, gpu), links, member, 0);
    executor->capture_steps();
    return executor;
}

}  // namespace inspan::cuda
