#include "gpus.h"

#include <mutex>

namespace inspan::cuda::test {
namespace {

std::mutex open_gpus_mutex;
std::map<std::tuple<int, int, std::string>, Gpu> open_gpus;

const Gpu& opened(const GpuInfo& info, int member = 0) {
    const std::lock_guard lock(open_gpus_mutex);
    const Gpu& gpu = open_gpus.try_emplace({info.ordinal, member, info.model}, info).first->second;
    gpu.context().make_current();
    return gpu;
}

}  // namespace

const Gpu& gpu_of(int ordinal, int member) {
    return opened(list_gpus().at(ordinal), member);
}

const Gpu& small_gpu() {
    GpuInfo info = first_gpu().info();
    info.model = "a small GPU";
    info.multiprocessors = 1;
    info.shared_bytes = 64 * 1024;
    return opened(info);
}

const Gpu& large_geforce() {
    GpuInfo info = first_gpu().info();
    info.model = "a large GeForce";
    info.multiprocessors = 170;
    return opened(info);
}

void close_gpus() {
    while (!open_gpus.empty()) {
        open_gpus.begin()->second.context().make_current();
        open_gpus.erase(open_gpus.begin());
    }
}

}  // namespace inspan::cuda::test
