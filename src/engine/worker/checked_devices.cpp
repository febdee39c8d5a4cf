#include "engine/worker/checked_devices.h"

#include "backend/cuda/executor.h"
#include "backend/cuda/self_check.h"
#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"

namespace inspan {
namespace {

constexpr const char* built_without_kernels = "this program was built without nvcc";

std::string why_no_nvidia() {
    const std::string problem = cuda::driver_problem();
    return problem.empty()
               ? "this host shows no NVIDIA GPU with a driver"
               : fmt::format("NVIDIA's driver does not start: {}. `inspan doctor` may know why", problem);
}

// Neither backend can run a GPU, though its driver is in order.
struct Unusable : Error {
    explicit Unusable(const Error& error) : Error(error) {}
};

class CheckedGpus final : public GpuFinder {
public:
    CheckedGpus(std::string forced, Announce announce)
        : forced_(std::move(forced)), announce_(std::move(announce)) {}

    std::vector<Device> all() override {
        std::vector<Device> devices;
        for (const cuda::GpuInfo& info : own_gpus()) {
            if (info.integrated) continue;
            try {
                devices.push_back(checked(info));
            } catch (const Unusable& error) {
                if (forced_ == backends::cuda) throw;
                note("warning: {}, so {} is left out", error.what(), info.name());
            }
        }
        if (devices.empty() && forced_ != backends::cuda) devices = GpuFinder::all();
        if (devices.empty()) explain_absence();
        return devices;
    }

    Device named(const std::string& name) override {
        const auto is_it = [&](const cuda::GpuInfo& info) { return name_key(info.name()) == name_key(name); };
        for (const cuda::GpuInfo& info : own_gpus()) {
            if (is_it(info)) return checked(info);
        }
        const bool is_cuda = name_key(name).starts_with("cuda");
        if (forced_ == backends::cuda && !is_cuda)
            throw bad_input("--backend cuda runs only the devices CUDA0, CUDA1 and so on, not {}", name);
        if (forced_ == backends::cuda && own_gpus().empty()) explain_absence();
        if (is_cuda && !ggml_lists(name) && cuda::list_gpus().empty()) note("{}", why_no_nvidia());
        if (is_cuda && !ggml_lists(name) && std::ranges::any_of(cuda::list_gpus(), is_it)) {
            throw bad_input("this build of ggml has no {}{}", name,
                            cuda::has_kernels() ? "; leave out --backend ggml"
                                                : fmt::format(", and {}", built_without_kernels));
        }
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
    // No GPU can be used. The CPU may take over only if no backend was asked for.
    void explain_absence() const {
        const bool has_nvidia = !cuda::list_gpus().empty();
        if (forced_ == backends::ggml) {
            throw bad_input("--backend ggml needs a GPU, and this build of ggml finds none{}",
                            has_nvidia ? "; it has no CUDA, so leave the flag out" : "");
        }
        if (forced_.empty()) {
            if (!cuda::driver_problem().empty()) note("warning: {}", why_no_nvidia());
            if (has_nvidia && !cuda::has_kernels())
                note("warning: the NVIDIA GPUs are left out: {}, and its ggml has no CUDA",
                     built_without_kernels);
            return;
        }
        if (!has_nvidia) throw bad_input("--backend cuda needs an NVIDIA GPU, and {}", why_no_nvidia());
        if (!cuda::has_kernels())
            throw bad_input("--backend cuda needs kernels, and {}", built_without_kernels);
        throw bad_input("an integrated GPU is used only by name; add --devices CUDA0");
    }

    std::vector<cuda::GpuInfo> own_gpus() const {
        return forced_ != backends::ggml && cuda::has_kernels() ? cuda::list_gpus()
                                                                : std::vector<cuda::GpuInfo>();
    }

    bool ggml_lists(const std::string& name) {
        return std::ranges::count(GpuFinder::names(), name_key(name), name_key) > 0;
    }

    Device checked(const cuda::GpuInfo& info) {
        if (const auto found = checked_.find(info.ordinal); found != checked_.end()) return found->second;
        auto [problem, free_bytes, context] = cuda::check_gpu(
            info, [&](bool begins) { announce_("the check of inspan's kernels on " + info.name(), begins); });
        const bool has_ggml = forced_.empty() && ggml_lists(info.name());
        if (problem.empty()) {
            // Opening one is slow, and this worker goes on to probe the GPU or to run on it.
            static std::vector<cuda::Context> kept;
            kept.push_back(std::move(*context));
            return checked_[info.ordinal] = {.name = info.name(),
                                             .description = info.model,
                                             .free_bytes = free_bytes,
                                             .id = info.id,
                                             .backend = backends::cuda,
                                             .may_use_ggml = has_ggml,
                                             .is_integrated = info.integrated};
        }
        const std::string text =
            fmt::format("inspan's kernels cannot run on {} ({}): {}", info.name(), info.model, problem);
        if (!has_ggml)
            throw Unusable(
                failure("{}{}", text, forced_.empty() ? ". This build of ggml has no CUDA either" : ""));
        note("warning: {}. It runs through ggml instead", text);
        return checked_[info.ordinal] = GpuFinder::named(info.name());
    }

    const std::string forced_;
    const Announce announce_;
    std::map<int, Device> checked_;
};

}  // namespace

std::vector<Device> find_checked_devices(const DeviceQuery& query, const Announce& announce) {
    CheckedGpus gpus(query.backend, announce);
    std::vector<Device> devices = find_devices(query.list, query.default_cpus, query.threads, gpus);
    if (!query.backend.empty() && std::ranges::all_of(devices, &Device::is_cpu))
        note("warning: --backend is for GPUs, and --devices names none");
    for (Device& device : devices) device.host_free_bytes = available_memory();
    return devices;
}

}  // namespace inspan
