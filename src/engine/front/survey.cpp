#include "engine/front/survey.h"

#include "base/log.h"

namespace inspan {

// After a fault in a kernel, CUDA is of no more use to that process.
Survey survey_devices(const Cluster& cluster, DeviceQuery query) {
    for (;; query.backend = backends::ggml) {
        auto workers = std::make_unique<Replica>(cluster);
        try {
            std::vector<Device> devices = workers->find_devices(query);
            return {std::move(workers), std::move(devices)};
        } catch (const PathError& error) {
            if (!query.backend.empty()) throw failure("{} failed: {}", error.path(), error.what());
            note("warning: {} failed: {}. Starting again with --backend ggml", error.path(), error.what());
        }
    }
}

}  // namespace inspan
