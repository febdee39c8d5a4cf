// The probe's jobs with our own kernels, launched as a step would launch them.
#include "backend/cuda/resident.h"
#include "probe/gpu_speed.h"

namespace inspan {
namespace {

using cuda::Memory;

class CudaJobs final : public GpuJobs {
public:
    explicit CudaJobs(const Device& device)
        : gpu_(cuda::find_gpu(device.name, device.id)),
          slab_(Memory::Kind::device, cuda::slab_bytes, "the probe"),
          workspace_(Memory::Kind::device, cuda::cublas_workspace_bytes, "the probe"),
          count_(Memory::Kind::device, sizeof(int), "the probe"),
          wide_products_(gpu_, slab_, workspace_) {}
    ~CudaJobs() override { bind(); }

    Job product(ggml_type type, int64_t rows, int64_t tokens) override {
        const cuda::WeightType held = cuda::held_type(type);
        const auto weights = filled(layout_of(held).matrix_bytes(rows, columns));
        const auto input = filled(6 * tokens * columns);
        const auto output = filled(4 * tokens * rows);
        cuda::Forms forms;
        forms.add(held);
        const cuda::Product product{
            .matrices = {{weights->at(), 0, nullptr, output->at<float>(), static_cast<int>(rows), held}},
            .input = lay_out_activations(*input, forms, tokens, 1, columns),
            .rows = counted(static_cast<int>(tokens)),
            .visits_per_input = 1};
        return [this, weights, input, output, product, tokens] {
            wide_products_.takes(tokens) ? wide_products_.multiply(product.matrices[0], product.input, tokens)
                                         : gpu_.multiply(product, tokens);
            gpu_.stream().wait();
        };
    }

    Job chain(int length) override {
        const auto values = filled(4 * 256);
        const cuda::AddNorm norm{
            .stream = values->at<float>(), .updated = values->at<float>(), .rows = counted(1), .width = 256};
        const auto graph = std::make_shared<cuda::Graph>(gpu_.stream().capture([&] {
            for (int i = 0; i < length; ++i) gpu_.add_norm(norm, 1);
        }));
        return [this, values, graph] {
            gpu_.stream().replay(*graph);
            gpu_.stream().wait();
        };
    }

    std::span<float> pinned(Bytes bytes) override {
        bind();
        host_ = {Memory::Kind::shared, bytes, "the probe"};
        copied_ = {Memory::Kind::device, bytes, "the probe"};
        return {host_.at<float>(), static_cast<size_t>(bytes / 4)};
    }

    void upload(Bytes bytes) override { copy(copied_, host_, bytes); }
    void download(Bytes bytes) override { copy(host_, copied_, bytes); }

    Job copy_to(GpuJobs& peer, Bytes bytes) override {
        const auto& other = dynamic_cast<const CudaJobs&>(peer);
        bind();
        if (!gpu_.context().reach(other.gpu_.context())) return {};
        return [this, &other, bytes] { copy(other.copied_, copied_, bytes); };
    }

private:
    // One thread may hold two devices' jobs.
    void bind() const { gpu_.context().make_current(); }

    std::shared_ptr<Memory> filled(Bytes bytes) const {
        auto memory = std::make_shared<Memory>(Memory::Kind::device, bytes, "the probe");
        gpu_.stream().fill(memory->at(), filler, bytes);
        return memory;
    }

    const int* counted(int rows) const {
        cuda::upload(gpu_.stream(), count_.at(), std::as_bytes(std::span(&rows, 1)));
        return count_.at<int>();
    }

    void copy(const Memory& target, const Memory& source, Bytes bytes) const {
        bind();
        gpu_.stream().copy(target.at(), source.at(), bytes);
        gpu_.stream().wait();
    }

    const cuda::Gpu gpu_;
    const Memory slab_, workspace_, count_;
    const cuda::WideProducts wide_products_;
    Memory host_, copied_;
};

}  // namespace

std::unique_ptr<GpuJobs> cuda_jobs(const Device& device) {
    return std::make_unique<CudaJobs>(device);
}

}  // namespace inspan
