// The probe's jobs as ggml's graphs.
#include "backend/ggml/memory.h"
#include "base/error.h"
#include "formats/ggml_log.h"
#include "probe/gpu_speed.h"

namespace inspan {
namespace {

class GgmlJobs final : public GpuJobs {
public:
    explicit GgmlJobs(const Device& device) : backend_(open_gpu(device)) {}

    Job product(ggml_type type, int64_t rows, int64_t tokens) override {
        return job_of([&](ggml_context* context) {
            return ggml_mul_mat(context, ggml_new_tensor_2d(context, type, columns, rows),
                                ggml_new_tensor_2d(context, GGML_TYPE_F32, columns, tokens));
        });
    }

    Job chain(int length) override {
        return job_of([&](ggml_context* context) {
            ggml_tensor* values = ggml_new_tensor_1d(context, GGML_TYPE_F32, 256);
            for (int i = 0; i < length; ++i) values = ggml_rms_norm(context, values, 1e-5F);
            return values;
        });
    }

    std::span<float> pinned(Bytes bytes) override {
        copied_ = ggml_new_tensor_1d(memory_.context.get(), GGML_TYPE_F32, bytes / 4);
        memory_.allocate(backend_.get(), "the probe");
        pinned_ = allocate_pinned(backend_.get(), bytes);
        return {static_cast<float*>(ggml_backend_buffer_get_base(pinned_.get())),
                static_cast<size_t>(bytes / 4)};
    }

    void upload(Bytes bytes) override {
        ggml_backend_tensor_set_async(backend_.get(), copied_, ggml_backend_buffer_get_base(pinned_.get()), 0,
                                      bytes);
        ggml_backend_synchronize(backend_.get());
    }

    void download(Bytes bytes) override {
        ggml_backend_tensor_get_async(backend_.get(), copied_, ggml_backend_buffer_get_base(pinned_.get()), 0,
                                      bytes);
        ggml_backend_synchronize(backend_.get());
    }

private:
    // `build` makes the graph's last node.
    Job job_of(const std::function<ggml_tensor*(ggml_context*)>& build) const {
        const auto tensors = std::make_shared<TensorBuffer>(256);
        const std::shared_ptr<ggml_context> graphs(ggml_init({ggml_graph_overhead(), nullptr, true}),
                                                   ggml_free);
        ggml_cgraph* graph = ggml_new_graph(graphs.get());
        ggml_build_forward_expand(graph, build(tensors->context.get()));
        tensors->allocate(backend_.get(), "the probe");
        ggml_backend_buffer_clear(tensors->buffer.get(), filler);
        return [backend = backend_.get(), tensors, graphs, graph] {
            if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS)
                throw failure("{} failed to compute: {}", ggml_backend_name(backend), take_ggml_error());
        };
    }

    ggml_backend_ptr backend_;
    TensorBuffer memory_{1};
    ggml_tensor* copied_ = nullptr;
    ggml_backend_buffer_ptr pinned_;
};

}  // namespace

std::unique_ptr<GpuJobs> ggml_jobs(const Device& device) {
    return std::make_unique<GgmlJobs>(device);
}

}  // namespace inspan
