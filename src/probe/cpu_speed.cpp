#include "probe/cpu_speed.h"

#include <unistd.h>

#include <cmath>
#include <cstring>

#include "backend/cpu/pages.h"
#include "kernels/attention.h"
#include "kernels/elementwise.h"
#include "kernels/matrix.h"
#include "probe/timing.h"

namespace inspan {
namespace {

constexpr int64_t columns = 2048;
constexpr int64_t batch_tokens = 64;
// A shared machine changes speed from one second to the next, so each figure is taken in several
// short turns, spread over the whole probe. One stalled turn must not decide a split.
constexpr int turns = 5;
constexpr double turn_s = 0.012;

// The last stands for all other types.
constexpr std::array timed_types{GGML_TYPE_F32,  GGML_TYPE_F16,   GGML_TYPE_BF16, GGML_TYPE_Q4_0,
                                 GGML_TYPE_Q5_0, GGML_TYPE_Q8_0,  GGML_TYPE_Q4_K, GGML_TYPE_Q5_K,
                                 GGML_TYPE_Q6_K, GGML_TYPE_MXFP4, GGML_TYPE_Q3_K};

// Jobs like a model's, over a block of memory several times the size of the last cache.
class Bench {
public:
    explicit Bench(std::span<const Device> devices)
        : size_(round_up(std::clamp<Bytes>(4 * sysconf(_SC_LEVEL3_CACHE_SIZE), 128 * mebibyte, gibibyte),
                         mebibyte)),
          pages_(size_, Pages::Size::huge),
          memory_(pages_.take(size_)),
          lanes_(devices.size()) {
        // In every type, this byte makes ordinary small numbers. Each device touches its own part first.
        time_in_step(devices, 0, [&](size_t device, ThreadPool&) {
            const Range part = Range{0, size_}.part(device, std::ssize(devices));
            std::memset(memory_ + part.begin, 0x11, part.size());
        });
    }

    // Puts the devices far apart, so that none finds in the cache what another has just read.
    void spread() {
        for (size_t i = 0; i < lanes_.size(); ++i)
            lanes_[i].position = Range{0, size_ / mebibyte}.part(i, std::ssize(lanes_)).begin * mebibyte;
    }

    Bytes size() const { return size_; }

    // A matrix of about `bytes`, which moves on through the first `span` bytes of memory from call to call.
    kernels::Matrix next_matrix(size_t device, ggml_type type, Bytes bytes, Bytes span) {
        kernels::Matrix matrix = matrix_of(type, bytes);
        Bytes& position = lanes_[device].position;
        if (position + matrix.bytes() > span) position = 0;
        matrix.data = memory_ + std::exchange(position, position + matrix.bytes());
        return matrix;
    }

    static kernels::Matrix matrix_of(ggml_type type, Bytes bytes) {
        return {type, round_up(bytes / Bytes(ggml_row_size(type, columns)) + 1, kernels::row_group), columns};
    }

    void multiply(size_t device, ThreadPool& thread_pool, const kernels::Matrix& matrix, int64_t tokens) {
        Lane& lane = lanes_[device];
        lane.output.resize(std::max<size_t>(lane.output.size(), tokens * matrix.rows));
        const kernels::Activations input{matrix.activation_format(), tokens, columns,
                                         reinterpret_cast<std::byte*>(lane.prepared.data())};
        if (std::exchange(lane.prepared_for, {input.format, tokens}) != std::pair(input.format, tokens))
            kernels::prepare(input, lane.values.data(), {0, tokens});
        thread_pool.share(matrix.rows / kernels::row_group, 1, [&](Range groups) {
            kernels::multiply(matrix, input, groups.scaled(kernels::row_group), lane.output.data());
        });
    }

    static constexpr int64_t head_size = 64;
    static constexpr int64_t group_heads = 4;
    static constexpr int64_t positions = 512;
    static constexpr Bytes head_bytes = 2 * positions * head_size * 2;

    // One KV head for each thread.
    void attend(ThreadPool& thread_pool, int64_t tokens) {
        Lane& lane = lanes_[0];
        const int64_t width = group_heads * head_size;
        lane.output.resize(std::max<size_t>(lane.output.size(), thread_pool.size() * tokens * width));
        if (lane.position + (thread_pool.size() + 1) * head_bytes > size_) lane.position = 0;
        std::byte* const start =
            memory_ + std::exchange(lane.position, lane.position + thread_pool.size() * head_bytes);
        thread_pool.share(thread_pool.size(), 1, [&](Range heads) {
            for (int64_t head = heads.begin; head < heads.end; ++head) {
                std::byte* keys = start + head * head_bytes;
                kernels::attend({GGML_TYPE_F16, head_size, keys, keys + head_bytes / 2},
                                {lane.values.data(), &lane.output[head * tokens * width], width, group_heads,
                                 tokens, positions - tokens});
            }
        });
    }

    // Three operations and the preparation of a product's input, as in a layer.
    void mix(ThreadPool& thread_pool, int64_t tokens, int64_t width) {
        Lane& lane = lanes_[0];
        lane.output.resize(std::max<size_t>(lane.output.size(), tokens * columns));
        lane.prepared_for = {};
        const kernels::Activations input{kernels::ActivationFormat::bytes_256, tokens, width,
                                         reinterpret_cast<std::byte*>(lane.prepared.data())};
        thread_pool.share(tokens, 1, [&](Range rows) {
            for (int64_t at = rows.begin * width; at < rows.end * width; at += width) {
                kernels::rms_norm(&lane.values[at], lane.values.data(), width, 1e-5F, &lane.output[at]);
                kernels::gate({}, &lane.output[at], &lane.values[at], width, &lane.output[at]);
                kernels::add(&lane.output[at], &lane.values[at], width);
            }
            kernels::prepare(input, lane.output.data(), rows);
        });
    }

private:
    struct Lane {
        Lane() {
            for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i * 37 % 101) / 50 - 1;
        }
        std::vector<float> values = std::vector<float>(batch_tokens * columns);
        std::vector<float> prepared = std::vector<float>(batch_tokens * columns);
        std::vector<float> output;
        std::pair<kernels::ActivationFormat, int64_t> prepared_for{};
        Bytes position = 0;
    };

    Bytes size_;
    Pages pages_;
    std::byte* memory_;
    std::vector<Lane> lanes_;
};

// Between steps, a rank wakes the sleeping scheduler and is woken in turn.
double step_seconds() {
    Queue<bool> results;
    Queue<bool> steps;
    const std::jthread scheduler([&] {
        while (results.pop(60, Waiting::sleep).value_or(false)) steps.push(true);
    });
    const double seconds = time_of(turn_s, [&] {
        results.push(true);
        steps.pop();
    });
    results.push(false);
    return 2 * seconds;
}

// Median seconds of each job by name, for one kind of device.
class Timings {
public:
    Timings(Bench& bench, std::span<const Device> all, const Device& one)
        : bench_(bench), all_(all), one_(&one, 1) {
        for (int turn = 0; turn < turns; ++turn) take_turn();
        for (auto& [name, times] : times_) std::ranges::sort(times);
    }

    MeasuredSpeed speed() const {
        MeasuredSpeed speed;
        const int threads = one_[0].threads;
        for (const Bytes span : spans())
            add_point(speed.read, span,
                      span * seconds(fmt::format("read {}", span)) /
                          Bench::matrix_of(GGML_TYPE_Q4_K, chunk(span)).bytes());
        for (const ggml_type type : timed_types) {
            const std::string name = ggml_type_name(type);
            const double weights = Bench::matrix_of(type, cached_bytes()).rows * columns;
            speed.products[type == timed_types.back() ? "other" : name] = {
                weights / seconds(name + " single"), weights * batch_tokens / seconds(name + " batch")};
        }
        speed.attention = threads * 32.0 * Bench::group_heads * (Bench::positions - 16) * 2 *
                          Bench::head_size / seconds("attention");
        speed.cache_read = threads * Bench::head_bytes / seconds("cache");
        speed.values = 4.0 * batch_tokens * columns / seconds("values");
        speed.op_s = seconds("op") / 4;
        speed.step_s = step_seconds();
        if (all_.size() == 1) return speed;
        speed.crowd = static_cast<int>(all_.size());
        speed.crowded_read =
            std::max(1.0, seconds("crowded read") / seconds(fmt::format("read {}", bench_.size())));
        speed.crowded_compute = std::max(1.0, seconds("crowded compute") / seconds("q4_K batch"));
        return speed;
    }

private:
    Bytes cached_bytes() const { return std::min(256 * kibibyte * one_[0].threads, 16 * mebibyte); }
    std::array<Bytes, 4> spans() const {
        return {256 * kibibyte, 4 * mebibyte, 24 * mebibyte, bench_.size()};
    }
    // About what a rank reads between two all-reduces.
    static Bytes chunk(Bytes span) { return std::min(span / 2, 6 * mebibyte); }
    double seconds(const std::string& name) const { return times_.at(name)[turns / 2]; }

    void take_turn() {
        const auto time = [&](const std::string& name, std::span<const Device> devices, double budget_s,
                              const std::function<void(size_t, ThreadPool&)>& job) {
            times_[name].push_back(time_in_step(devices, budget_s, job));
        };
        const auto product = [&](ggml_type type, Bytes bytes, Bytes span, int64_t tokens) {
            return [=, this](size_t device, ThreadPool& thread_pool) {
                bench_.multiply(device, thread_pool, bench_.next_matrix(device, type, bytes, span), tokens);
            };
        };
        for (const ggml_type type : timed_types) {
            const std::string name = ggml_type_name(type);
            time(name + " single", one_, turn_s / 2, product(type, cached_bytes(), 0, 1));
            time(name + " batch", one_, type == GGML_TYPE_Q4_K ? 5 * turn_s : 2 * turn_s,
                 product(type, cached_bytes(), bench_.size(), batch_tokens));
            if (type == GGML_TYPE_Q4_K && all_.size() > 1)
                time("crowded compute", all_, 8 * turn_s,
                     product(type, cached_bytes(), bench_.size(), batch_tokens));
        }
        for (const Bytes span : spans())
            time(fmt::format("read {}", span), one_, span == bench_.size() ? 8 * turn_s : turn_s,
                 product(GGML_TYPE_Q4_K, chunk(span), span, 1));
        if (all_.size() > 1) {
            bench_.spread();
            time("crowded read", all_, 10 * turn_s,
                 product(GGML_TYPE_Q4_K, chunk(bench_.size()), bench_.size(), 1));
        }
        time("attention", one_, turn_s,
             [&](size_t, ThreadPool& thread_pool) { bench_.attend(thread_pool, 32); });
        time("cache", one_, turn_s, [&](size_t, ThreadPool& thread_pool) { bench_.attend(thread_pool, 1); });
        time("values", one_, turn_s,
             [&](size_t, ThreadPool& thread_pool) { bench_.mix(thread_pool, batch_tokens, columns); });
        time("op", one_, turn_s / 4, [&](size_t, ThreadPool& thread_pool) {
            bench_.mix(thread_pool, std::min<int64_t>(thread_pool.size(), batch_tokens), 256);
        });
    }

    Bench& bench_;
    std::span<const Device> all_;
    std::span<const Device> one_;
    std::map<std::string, std::vector<double>> times_;
};

}  // namespace

std::vector<MeasuredSpeed> measure_cpus(std::span<const Device> devices) {
    if (devices.empty()) return {};
    Bench bench(devices);
    std::map<int, MeasuredSpeed> by_threads;
    std::vector<MeasuredSpeed> speeds;
    for (const Device& device : devices) {
        if (!by_threads.contains(device.threads))
            by_threads[device.threads] = Timings(bench, devices, device).speed();
        speeds.push_back(by_threads[device.threads]);
    }
    return speeds;
}

}  // namespace inspan
