#include "backend/cpu/executor.h"

#include "backend/cpu/attention.h"
#include "backend/cpu/experts.h"
#include "kernels/elementwise.h"

namespace inspan {
namespace {

Bytes prepared_bytes(const RankProgram& program) {
    Bytes most = 0;
    for (const Segment& segment : program.segments) {
        for (const Op& op : segment.ops) {
            if (op.kind != Op::Kind::multiply && op.kind != Op::Kind::experts) continue;
            most =
                std::max(most, kernels::activations_bytes(program.max_rows(op.input.rows), op.input.width));
        }
    }
    return most;
}

std::array<float*, value_count> take_values(const RankProgram& program, Pages& pages) {
    std::array<float*, value_count> values{};
    std::ranges::transform(program.value_sizes(), values.begin(), [&](int64_t size) {
        return reinterpret_cast<float*>(pages.take(size * Bytes{sizeof(float)}));
    });
    return values;
}

// Huge pages make attention a third faster, but even a short sequence touches one in every head.
Pages::Size pool_page_size(const RankProgram& program) {
    return program.capacity.context > 4096 ? Pages::Size::huge : Pages::Size::small;
}

// What twins share.
struct Resident {
    Resident(const Assignment& assignment, int threads, std::span<const int> processors)
        : thread_pool(threads, processors),
          pool_pages(assignment.program.kv_bytes() + kernels::cache_slack_bytes,
                     pool_page_size(assignment.program)),
          pool(pool_pages.take(assignment.program.kv_bytes())),
          weights(assignment) {}

    ThreadPool thread_pool;
    Pages pool_pages;
    std::byte* pool;
    CpuWeights weights;
};

class CpuExecutor final : public Executor {
public:
    CpuExecutor(const Assignment& assignment, std::shared_ptr<Resident> resident)
        : assignment_(assignment),
          resident_(std::move(resident)),
          program_(assignment.program),
          config_(assignment.model.spec().config),
          heartbeat_(assignment.heartbeat),
          threads_(resident_->thread_pool),
          value_pages_(program_.activation_bytes() / program_.activation_sets + prepared_bytes(program_) +
                           64 * value_count,
                       Pages::Size::huge),
          prepared_data_(value_pages_.take(prepared_bytes(program_))),
          values_(take_values(program_, value_pages_)),
          attention_(assignment, threads_, resident_->pool),
          weights_(resident_->weights),
          experts_(assignment, weights_, threads_,
                   {prepared_data_, reinterpret_cast<std::byte*>(data(Value::padded)), data(Value::gate),
                    data(Value::up)}) {}

    std::unique_ptr<Executor> second_stream() override {
        return std::make_unique<CpuExecutor>(assignment_, resident_);
    }

    void run(size_t segment) override {
        prepared_from_.reset();
        for (std::span<const Op> rest = program_.segments[segment].ops; !rest.empty(); ++heartbeat_.beats) {
            const std::span<const Op> ops = rest.first(joint_count(rest));
            if (rows()[ops[0].output.rows] > 0) execute(ops);
            for (const Op& op : ops) {
                const bool overwritten = prepared_from_ && prepared_from_->first == op.output.value;
                if (overwritten || op.kind == Op::Kind::experts) prepared_from_.reset();
            }
            rest = rest.subspan(ops.size());
        }
        ahead_ = first_weights(program_.segments[(segment + 1) % program_.segments.size()]);
    }

    bool read_ahead() override {
        const size_t bytes = std::min<size_t>(ahead_.size(), 64 * kibibyte);
        for (size_t i = 0; i < bytes; i += 64) __builtin_prefetch(&ahead_[i], 0, 2);
        ahead_ = ahead_.subspan(bytes);
        return bytes > 0;
    }

    std::span<float> host(const Operand& operand) override {
        return {data(operand.value), static_cast<size_t>(rows()[operand.rows] * operand.width)};
    }

private:
    void start(const Batch& batch) override {
        batch_ = &batch;
        attention_.begin(batch);
    }

    float* data(Value value) const { return values_[static_cast<size_t>(value)]; }
    float* row(const Operand& operand, int64_t index) const {
        return data(operand.value) + index * operand.width;
    }

    // Products of one input, such as query, key and value, are one job, so the threads meet only once.
    size_t joint_count(std::span<const Op> ops) const {
        const auto format = [&](const Op& op) { return weights_.matrix(op.index).activation_format(); };
        const auto joins = [&](const Op& op) {
            return op.kind == Op::Kind::multiply && op.input == ops[0].input && format(op) == format(ops[0]);
        };
        return std::max<size_t>(1, std::ranges::find_if_not(ops, joins) - ops.begin());
    }

    // As many as can be expected to stay in the cache. Slices lie in the order of their use.
    std::span<const std::byte> first_weights(const Segment& segment) const {
        std::span<const std::byte> found;
        for (const Op& op : segment.ops) {
            if (op.kind != Op::Kind::multiply) continue;
            const kernels::Matrix matrix = weights_.matrix(op.index);
            if (!found.empty() && matrix.data != found.data() + found.size()) break;
            found = {found.empty() ? matrix.data : found.data(), matrix.data + matrix.bytes()};
        }
        return found.first(std::min<size_t>(found.size(), 8 * mebibyte));
    }

    void execute(std::span<const Op> ops) {
        const Op& op = ops[0];
        switch (op.kind) {
            case Op::Kind::multiply: return multiply(ops);
            case Op::Kind::multiply_heads: return multiply_heads(op);
            case Op::Kind::keep_outputs: return keep_outputs(op);
            case Op::Kind::attend:
                return attention_.attend(op.index, row(op.input, 0), op.input.width, data(Value::key),
                                         data(Value::value), row(op.output, 0));
            case Op::Kind::experts:
                return experts_.run(op, row(op.input, 0), host(program_.routes(op.input.rows)),
                                    host(op.output));
            default:
                // Routing passes over a token's scores once for each expert that it takes.
                const int64_t values = op.output.width * (op.kind == Op::Kind::route ? op.input.width : 1);
                threads_.share(rows()[op.output.rows], ThreadPool::least_values / values, [&](Range part) {
                    for (int64_t i = part.begin; i < part.end; ++i) execute_row(op, i);
                });
        }
    }

    void execute_row(const Op& op, int64_t index) const {
        const float* input = row(op.input, index);
        float* output = row(op.output, index);
        const int64_t width = op.output.width;
        switch (op.kind) {
            case Op::Kind::normalize: {
                const std::vector<float>& weight = weights_.vector(op.index);
                for (int64_t i = 0; i < width; i += std::ssize(weight)) {
                    kernels::rms_norm(input + i, weight.data(), std::ssize(weight), config_.norm_epsilon,
                                      output + i);
                }
                return;
            }
            case Op::Kind::rotate:
                for (int64_t i = 0; i < width; i += config_.rotated_size())
                    attention_.rotate(index, output + i);
                return;
            case Op::Kind::pad:
                std::fill_n(output, width, 0.0F);
                std::copy_n(input, op.input.width, output + op.index);
                return;
            case Op::Kind::route:
                return route_token(config_.experts, input,
                                   op.index < 0 ? nullptr : weights_.vector(op.index).data(), output);
            case Op::Kind::add_bias: return kernels::add(output, weights_.vector(op.index).data(), width);
            case Op::Kind::add: return kernels::add(output, input, width);
            case Op::Kind::gate: return kernels::swiglu(output, input, width);
            default: return;
        }
    }

    void multiply(std::span<const Op> ops) {
        const Operand& source = ops[0].input;
        const kernels::Activations input{weights_.matrix(ops[0].index).activation_format(),
                                         rows()[source.rows], weights_.matrix(ops[0].index).columns,
                                         prepared_data_};
        if (const std::pair wanted{source.value, input.format}; prepared_from_ != wanted) {
            threads_.share(input.tokens, ThreadPool::least_values / input.columns,
                           [&](Range tokens) { kernels::prepare(input, row(source, 0), tokens); });
            prepared_from_ = wanted;
        }
        int64_t all_groups = 0;
        for (const Op& op : ops) all_groups += divide_up(op.output.width, kernels::row_group);
        threads_.share(all_groups, 1, [&](Range groups) {
            Range part = groups.scaled(kernels::row_group);
            for (const Op& op : ops) {
                const Range own{std::max<int64_t>(part.begin, 0), std::min(part.end, op.output.width)};
                if (own.begin < own.end)
                    kernels::multiply(weights_.matrix(op.index), input, own, row(op.output, 0));
                const int64_t passed = round_up(op.output.width, kernels::row_group);
                part = {part.begin - passed, part.end - passed};
            }
            ++heartbeat_.beats;
        });
    }

    void multiply_heads(const Op& op) {
        const int64_t heads = program_.slices[op.index].matrices;
        const int64_t tokens = rows()[op.input.rows];
        threads_.share(heads, 1, [&](Range part) {
            thread_local std::vector<std::byte> prepared;
            for (int64_t head = part.begin; head < part.end; ++head, ++heartbeat_.beats) {
                const kernels::Matrix matrix = weights_.matrix(op.index, head);
                prepared.resize(
                    std::max<size_t>(prepared.size(), kernels::activations_bytes(tokens, matrix.columns)));
                const kernels::Activations activations{matrix.activation_format(), tokens, matrix.columns,
                                                       prepared.data()};
                const float* input = row(op.input, 0) + head * op.input.width / heads;
                float* output = row(op.output, 0) + head * op.output.width / heads;
                kernels::prepare(activations, input, op.input.width, {0, tokens});
                kernels::multiply(matrix, activations, {0, matrix.rows}, output, op.output.width);
                const int64_t rest = op.input.width / heads - matrix.columns;
                for (int64_t token = 0; token < tokens && rest > 0; ++token) {
                    float* rotated = output + token * op.output.width + matrix.rows;
                    std::copy_n(input + token * op.input.width + matrix.columns, rest, rotated);
                    attention_.rotate(token, rotated);
                }
            }
        });
    }

    void keep_outputs(const Op& op) const {
        int64_t token = 0;
        int64_t kept = 0;
        for (const Run& run : batch_->runs) {
            token += run.tokens;
            if (run.wants_logits)
                std::copy_n(row(op.input, token - 1), op.input.width, row(op.output, kept++));
        }
    }

    const Assignment assignment_;
    const std::shared_ptr<Resident> resident_;
    const RankProgram& program_;
    const ModelConfig& config_;
    Heartbeat& heartbeat_;
    ThreadPool& threads_;
    Pages value_pages_;
    std::byte* prepared_data_;
    std::optional<std::pair<Value, kernels::ActivationFormat>> prepared_from_;
    std::array<float*, value_count> values_;
    CpuAttention attention_;
    const CpuWeights& weights_;
    CpuExperts experts_;
    const Batch* batch_ = nullptr;
    std::span<const std::byte> ahead_;  // weights of the next segment that are not yet on their way
};

}  // namespace

std::unique_ptr<Executor> make_cpu_executor(const Assignment& assignment, int threads,
                                            std::span<const int> processors) {
    return std::make_unique<CpuExecutor>(assignment,
                                         std::make_shared<Resident>(assignment, threads, processors));
}

}  // namespace inspan
