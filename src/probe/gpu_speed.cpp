#include "probe/gpu_speed.h"

#include "probe/timing.h"

namespace inspan {
namespace {

constexpr int64_t batch_tokens = 256;
constexpr double budget_s = 0.04;

// Grows the matrix until it is far larger than any cache, or takes long enough to time. Returns
// weights × tokens for a second.
double product_rate(GpuJobs& jobs, ggml_type type, int64_t tokens, Bytes most_bytes, double step_s) {
    for (int64_t rows = 64;; rows *= 4) {
        const double seconds = time_of(budget_s, jobs.product(type, rows, tokens));
        if (seconds < 0.01 &&
            4 * rows * Bytes(ggml_row_size(type, GpuJobs::columns) + 4 * tokens) <= most_bytes)
            continue;
        return static_cast<double>(rows * GpuJobs::columns * tokens) /
               std::max(seconds - step_s, seconds / 2);
    }
}

}  // namespace

MeasuredSpeed measure_gpu(GpuJobs& jobs, Bytes free_bytes) {
    const Bytes most_bytes = std::min(free_bytes / 2, gibibyte);
    MeasuredSpeed speed;
    speed.step_s = time_of(budget_s, jobs.chain(1));
    speed.op_s = std::max(0.0, time_of(budget_s, jobs.chain(65)) - speed.step_s) / 64;
    for (const auto& [name, type] : {std::pair{"f16", GGML_TYPE_F16}, {"other", GGML_TYPE_Q4_K}}) {
        speed.products[name] = {product_rate(jobs, type, 1, most_bytes, speed.step_s),
                                product_rate(jobs, type, batch_tokens, most_bytes, speed.step_s)};
    }
    // One token by F16 weights is bound by memory alone. The rest follow from these two rates.
    MeasuredSpeed::Product& plain = speed.products["f16"];
    const double bandwidth = 2 * plain.single;
    plain.single *= 4;
    speed.read = Curve::line(0, bandwidth);
    speed.attention = 0.6 * plain.batch;
    speed.cache_read = 0.8 * bandwidth;
    speed.values = bandwidth / 8;
    return speed;
}

double usual_request_s(const MeasuredSpeed& speed, const std::string& backend, bool shares) {
    constexpr double weights = 8e9, layers = 32, prompt_tokens = 512, output_tokens = 256;
    const double kernels = layers * (backend == backends::cuda ? 9 : 26);
    // On ggml each sum ends a launch.
    const double launches = 1 + (shares && backend == backends::ggml ? 2 * layers : 0);
    const MeasuredSpeed::Product& rates = speed.products.at("other");
    return prompt_tokens * weights / rates.batch +
           output_tokens * (weights / rates.single + kernels * speed.op_s + launches * speed.step_s);
}

}  // namespace inspan
