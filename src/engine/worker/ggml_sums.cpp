#include "engine/worker/ggml_sums.h"

#include <cmath>

#include "backend/ggml/memory.h"
#include "backend/ggml/nccl_sum.h"
#include "kernels/wire_codec.h"

namespace inspan {
namespace {

struct SumSize {
    int64_t values;
    ggml_type type;
};

// A token of a small model, a small batch, and a chunk of a prompt. The last two also come narrowed.
constexpr std::array<SumSize, 5> sum_sizes{{{4096, GGML_TYPE_F32},
                                            {65536, GGML_TYPE_F32},
                                            {1 << 20, GGML_TYPE_F32},
                                            {65536, GGML_TYPE_BF16},
                                            {1 << 20, GGML_TYPE_BF16}}};

// Each tested size stands for those up to four times as large.
size_t size_for(const ggml_tensor* tensor) {
    size_t index = std::ranges::find(sum_sizes, tensor->type, &SumSize::type) - sum_sizes.begin();
    while (index + 1 < sum_sizes.size() && sum_sizes[index + 1].type == tensor->type &&
           ggml_nelements(tensor) > 4 * sum_sizes[index].values)
        ++index;
    return index;
}

Wire wire_of(const ggml_tensor* tensor) {
    return tensor->type == GGML_TYPE_F32 ? Wire::f32 : Wire::bf16;
}

// For bf16, each value is the term of one member alone, and small enough for eight bits.
std::vector<std::byte> encoded_terms(const ggml_tensor* tensor, Range members, int64_t all) {
    std::vector<float> values = known_terms(members, ggml_nelements(tensor));
    for (int64_t i = 0; tensor->type == GGML_TYPE_BF16 && i < std::ssize(values); ++i)
        values[i] = static_cast<float>(i % all >= members.begin && i % all < members.end ? 1 + i % 251 : 0);
    return encode_message(wire_of(tensor), values);
}

class GgmlTester {
public:
    GgmlTester(const PathTrial& trial, ggml_backend_t backend)
        : trial_(trial), backend_(backend), jury_(trial) {}

    GgmlSums choose(DeviceReducer* reducer, bool narrows) {
        if (!jury_.all_agree(backend_ != nullptr)) return {};
        GgmlSums sums{.narrows = narrows};
        // The devices' own sums would undo a wire that is narrower still.
        if (trial_.wire == Wire::q8 && trial_.spans_hosts()) return sums;
        allocate(sums.narrows);
        const bool has_nccl = jury_.may_try_nccl(GgmlNccl::reaches(tensors_[0]));
        const bool has_own = jury_.all_agree(reducer != nullptr && trial_.allows(backend_path));
        if (!has_nccl && !has_own) return sums;
        best_s_ = seconds_of([&](ggml_backend_t, ggml_tensor* tensor) { return through_host(tensor); });
        if (has_nccl) {
            consider(nccl_path, [&]() -> DeviceSum {
                return GgmlNccl(tensors_[0], [&] { return jury_.start_nccl(); });
            });
        }
        // The backend's own sum runs on the streams of whole steps.
        sums.of_halves = best();
        if (has_own) {
            consider(backend_path, [&]() -> DeviceSum {
                return [reducer, member = trial_.member()](ggml_backend_t, ggml_tensor* tensor) {
                    return reducer->reduce(member, tensor);
                };
            });
        }
        sums.of_steps = best();
        return sums;
    }

private:
    void allocate(bool narrows) {
        for (const auto& [values, type] : sum_sizes) {
            if (narrows || type == GGML_TYPE_F32)
                tensors_.push_back(ggml_new_tensor_1d(memory_.context.get(), type, values));
        }
        memory_.allocate(backend_, "a test of the all-reduce");
    }

    DeviceSum best() const {
        return [best = best_](ggml_backend_t backend, ggml_tensor* tensor) {
            const DeviceSum& sum = best[size_for(tensor)];
            return sum && sum(backend, tensor);
        };
    }

    // The same copies as in a step, to and from pinned memory.
    bool through_host(ggml_tensor* tensor) {
        if (!pinned_) pinned_ = allocate_pinned(backend_, sum_sizes.back().values * sizeof(float));
        auto* bytes = static_cast<std::byte*>(ggml_backend_buffer_get_base(pinned_.get()));
        ggml_backend_tensor_get_async(backend_, tensor, bytes, 0, ggml_nbytes(tensor));
        ggml_backend_synchronize(backend_);
        const bool narrowed = tensor->type != GGML_TYPE_F32;
        widened_.resize(ggml_nelements(tensor));
        const std::span values(narrowed ? widened_.data() : reinterpret_cast<float*>(bytes), widened_.size());
        if (narrowed) kernels::decode(Wire::bf16, bytes, values, false);
        jury_.group().start_sum(values);
        jury_.group().finish_sum(values);
        if (narrowed) kernels::encode(Wire::bf16, values, bytes);
        ggml_backend_tensor_set_async(backend_, tensor, bytes, 0, ggml_nbytes(tensor));
        return true;
    }

    bool is_right(const DeviceSum& sum, ggml_tensor* tensor) const {
        const int64_t members = trial_.stage.size();
        std::vector<std::byte> bytes = encoded_terms(tensor, {trial_.member(), trial_.member() + 1}, members);
        ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
        const bool taken = sum(backend_, tensor);
        ggml_backend_synchronize(backend_);
        ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());
        return !taken || bytes == encoded_terms(tensor, {0, members}, members);
    }

    // For each size, added up over the ranks. As in a step, sums follow each other with no wait between them
    // but their own, or one that is asynchronous could not show its gain.
    std::vector<float> seconds_of(const DeviceSum& sum) {
        std::vector<float> seconds;
        for (ggml_tensor* tensor : tensors_) {
            const bool taken = sum(backend_, tensor);
            ggml_backend_synchronize(backend_);
            const Stopwatch elapsed;
            for (int round = ggml_nelements(tensor) > 65536 ? 3 : 12; round > 0; --round)
                sum(backend_, tensor);
            ggml_backend_synchronize(backend_);
            seconds.push_back(taken ? static_cast<float>(elapsed.seconds()) : INFINITY);
        }
        return jury_.summed(seconds);
    }

    void consider(const char* path, const std::function<DeviceSum()>& start) {
        DeviceSum sum;
        std::vector<float> seconds;
        const auto works = [&] {
            sum = start();
            const auto right =
                std::ranges::count_if(tensors_, [&](ggml_tensor* each) { return is_right(sum, each); });
            seconds = seconds_of(sum);
            return right == std::ssize(tensors_);
        };
        if (!jury_.passes(path, works)) return;
        for (size_t i = 0; i < tensors_.size(); ++i) {
            if (seconds[i] >= best_s_[i]) continue;
            best_s_[i] = seconds[i];
            best_[i] = sum;
        }
    }

    const PathTrial& trial_;
    ggml_backend_t backend_;
    Jury jury_;
    TensorBuffer memory_{sum_sizes.size()};
    ggml_backend_buffer_ptr pinned_;
    std::vector<float> widened_;
    std::vector<ggml_tensor*> tensors_;
    std::array<DeviceSum, sum_sizes.size()> best_;
    std::vector<float> best_s_;
};

}  // namespace

GgmlSums choose_ggml_sums(const PathTrial& trial, ggml_backend_t backend, DeviceReducer* reducer,
                          bool narrows) {
    return trial.stage.size() == 1 ? GgmlSums() : GgmlTester(trial, backend).choose(reducer, narrows);
}

}  // namespace inspan
