#include "engine/backends.h"

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "cuda/executor.h"
#include "cuda/self_check.h"

namespace inspan {
namespace {

class CheckedGpus final : public GpuFinder {
public:
    explicit CheckedGpus(std::string backend) : backend_(std::move(backend)) {}

    std::vector<Device> all() override {
        std::vector<Device> devices;
        for (const cuda::GpuInfo& info : own_gpus()) {
            if (info.integrated) continue;
            try {
                devices.push_back(checked(info));
            } catch (const Error& error) {
                if (backend_ == backends::cuda) throw;
                note("warning: {}", error.what());
            }
        }
        if (devices.empty() && backend_ == backends::cuda)
            throw bad_input("--backend cuda {}", what_is_missing());
        return devices.empty() ? GpuFinder::all() : devices;
    }

    Device named(const std::string& name) override {
        for (const cuda::GpuInfo& info : own_gpus()) {
            if (name_key(info.name()) == name_key(name)) return checked(info);
        }
        const bool is_cuda = name_key(name).starts_with("cuda");
        if (backend_ == backends::cuda && (!is_cuda || own_gpus().empty()))
            throw bad_input("--backend cuda {}", is_cuda ? what_is_missing() : "cannot run " + name);
        if (backend_ == backends::ggml && is_cuda && !ggml_lists(name) && !cuda::list_gpus().empty())
            throw bad_input("this build of ggml has no {}; leave out --backend ggml", name);
        return GpuFinder::named(name);
    }

    std::vector<std::string> names() override {
        std::vector<std::string> known = GpuFinder::names();
        for (const cuda::GpuInfo& info : own_gpus()) {
            if (!ggml_lists(info.name())) known.push_back(info.name());
        }
        return known;
    }

private:
    static std::string what_is_missing() {
        return cuda::list_gpus().empty() ? "needs an NVIDIA GPU and its driver, and this host shows none"
                                         : "needs kernels, and this program was built without nvcc";
    }

    std::vector<cuda::GpuInfo> own_gpus() const {
        return backend_ != backends::ggml && cuda::has_kernels() ? cuda::list_gpus()
                                                                 : std::vector<cuda::GpuInfo>();
    }

    bool ggml_lists(const std::string& name) {
        return std::ranges::count(GpuFinder::names(), name_key(name), name_key) > 0;
    }

    Device checked(const cuda::GpuInfo& info) {
        if (const auto found = checked_.find(info.ordinal); found != checked_.end()) return found->second;
        const auto [problem, free_bytes] = cuda::check_gpu(info);
        const bool has_ggml = backend_.empty() && ggml_lists(info.name());
        if (problem.empty()) {
            return checked_[info.ordinal] = {.name = info.name(),
                                             .description = info.model,
                                             .free_bytes = free_bytes,
                                             .id = info.id,
                                             .backend = backends::cuda,
                                             .may_use_ggml = has_ggml};
        }
        const std::string text =
            fmt::format("inspan's kernels cannot run on {} ({}): {}", info.name(), info.model, problem);
        if (!has_ggml)
            throw failure("{}{}", text, backend_.empty() ? ". This build of ggml has no CUDA either" : "");
        note("warning: {}. It runs through ggml instead", text);
        return checked_[info.ordinal] = GpuFinder::named(info.name());
    }

    const std::string backend_;
    std::map<int, Device> checked_;
};

// Our kernels would hold these as Q8_0.
std::string type_without_kernels(const ModelSpec& spec) {
    for (const TensorSpec& tensor : spec.tensors) {
        const bool multiplied = tensor.role != Role::embedding || spec.config.tied;
        if (multiplied && static_cast<ggml_type>(cuda::held_type(tensor.type)) != tensor.type)
            return upper(ggml_type_name(tensor.type)) + " weights";
    }
    return "";
}

}  // namespace

std::vector<Device> find_checked_devices(const DeviceQuery& query) {
    CheckedGpus gpus(query.backend);
    return find_devices(query.list, query.default_cpus, query.threads, gpus);
}

void suit_backends(std::vector<Device>& devices, const ModelSpec& spec) {
    const std::string obstacle = cuda::obstacle(spec.config);
    const std::string reason = obstacle.empty() ? type_without_kernels(spec) : obstacle;
    for (Device& device : devices) {
        if (device.backend != backends::cuda || reason.empty()) continue;
        if (!device.may_use_ggml && !obstacle.empty())
            throw bad_input("inspan's CUDA kernels do not take {}; use --backend ggml, or another device",
                            reason);
        if (!std::exchange(device.may_use_ggml, false)) continue;
        note("{} runs through ggml, because inspan's kernels do not take {}", device.label(), reason);
        device.backend = backends::ggml;
    }
}

}  // namespace inspan
