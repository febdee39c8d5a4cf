#include "sharding/partition.h"

#include <algorithm>
#include <numeric>
#include <queue>

#include "base/error.h"
#include "base/strings.h"

namespace inspan {
namespace {

double sum_of(std::span<const double> values) {
    return std::accumulate(values.begin(), values.end(), 0.0);
}

// What the tensors that `axis` divides weigh for each of its `size` indices, in the given layers.
double bytes_per_index(const ModelSpec& spec, Range layers, Axis axis, int64_t size) {
    Bytes bytes = 0;
    for (const TensorSpec& tensor : spec.tensors) {
        const bool inside = tensor.layer >= layers.begin && tensor.layer < layers.end;
        if (inside && (tensor.row_axis == axis || tensor.column_axis == axis)) bytes += tensor.bytes();
    }
    return static_cast<double>(bytes) / static_cast<double>(size);
}

// The last stage also holds the output head, which can outweigh several layers.
std::vector<Range> divide_layers(const ModelSpec& spec, std::span<const double> weights, double head_weight) {
    const int64_t layers = spec.config.layers;
    std::vector<double> before(layers + 1);
    for (const TensorSpec& tensor : spec.tensors) {
        if (tensor.layer >= 0) before[tensor.layer + 1] += static_cast<double>(tensor.bytes());
    }
    before.back() += head_weight * static_cast<double>(spec.tensors[spec.head].bytes());
    std::partial_sum(before.begin(), before.end(), before.begin());

    // Fills each stage up to `limit` bytes for each unit of its weight; the last takes what is left.
    const auto fill = [&](double limit) {
        std::vector<Range> stages;
        for (int64_t stage = 0, end = 0; stage < std::ssize(weights); ++stage) {
            const int64_t begin = end++;
            const int64_t stages_after = std::ssize(weights) - stage - 1;
            while (end < layers - stages_after &&
                   (stages_after == 0 || before[end + 1] - before[begin] <= limit * weights[stage]))
                ++end;
            stages.push_back({begin, end});
        }
        return stages;
    };
    // The smallest limit that the last stage also keeps to, or that leaves it a single layer.
    double low = 0;
    double high = before.back() / *std::ranges::min_element(weights);
    for (int i = 0; i < 40; ++i) {
        const double limit = (low + high) / 2;
        const Range last = fill(limit).back();
        (last.size() == 1 || before.back() - before[last.begin] <= limit * weights.back() ? high : low) =
            limit;
    }
    return fill(high);
}

// Whole KV groups while there are enough. Beyond that, ranks share a group, and each keeps a copy of
// its KV head.
std::vector<Range> divide_heads(const ModelConfig& config, std::span<const double> weights) {
    const int64_t group = config.group_size();
    std::vector<Range> heads;
    // GPUs fuse latent attention for four heads at a time.
    if (config.is_latent() && config.heads % 4 == 0 && config.heads >= 4 * std::ssize(weights)) {
        for (const Range fours : apportion(config.heads / 4, weights)) heads.push_back(fours.scaled(4));
        return heads;
    }
    if (std::ssize(weights) <= config.kv_heads) {
        for (const Range groups : apportion(config.kv_heads, weights)) heads.push_back(groups.scaled(group));
        return heads;
    }
    for (int64_t kv_head = 0; kv_head < config.kv_heads; ++kv_head) {
        const Range ranks = Range{0, std::ssize(weights)}.part(kv_head, config.kv_heads);
        for (const Range part : apportion(group, weights.subspan(ranks.begin, ranks.size()))) {
            heads.push_back({kv_head * group + part.begin, kv_head * group + part.end});
        }
    }
    return heads;
}

// Cuts at multiples of `granule`, or of a smaller power of two if there are too few of those.
std::vector<Range> divide_axis(int64_t size, int64_t granule, std::span<const double> weights) {
    while (granule > 1 && size / granule < std::ssize(weights)) granule /= 2;
    std::vector<Range> ranges = apportion(size / granule, weights);
    for (Range& range : ranges) range = range.scaled(granule);
    ranges.back().end = size;
    return ranges;
}

// Consecutive ranks form `ep` sets. Each set holds its own experts, and its ranks divide their channels.
void divide_experts(const ExpertConfig& experts, int ep, int64_t granule, std::span<const double> weights,
                    std::vector<Shard>& shares) {
    const size_t size = weights.size() / ep;
    std::vector<double> set_weights(ep);
    for (int set = 0; set < ep; ++set) set_weights[set] = sum_of(weights.subspan(set * size, size));
    const std::vector<Range> held = apportion(experts.count, set_weights);
    for (int set = 0; set < ep; ++set) {
        const std::vector<Range> channels =
            divide_axis(experts.channels, granule, weights.subspan(set * size, size));
        for (size_t i = 0; i < size; ++i) {
            shares[set * size + i].experts = held[set];
            shares[set * size + i].expert_channels = channels[i];
        }
    }
    if (experts.shared == 0) return;
    const std::vector<Range> shared = divide_axis(experts.shared * experts.channels, granule, weights);
    for (size_t i = 0; i < shares.size(); ++i) shares[i].shared_channels = shared[i];
}

// Each rank has whole experts of its own, and all of everything else in a layer.
std::vector<Shard> divide_experts_only(const ModelConfig& config, std::span<const double> weights) {
    const ExpertConfig& experts = config.experts;
    const std::vector<Range> held = apportion(experts.count, weights);
    const std::vector<Range> vocabulary = divide_axis(config.vocabulary, 32, weights);
    std::vector<Shard> shares(weights.size());
    for (size_t i = 0; i < shares.size(); ++i) {
        shares[i] = {{0, config.heads}, {0, config.channels},  vocabulary[i],
                     held[i],           {0, experts.channels}, {0, experts.shared * experts.channels}};
    }
    return shares;
}

std::vector<Shard> divide_stage(const ModelSpec& spec, Range layers, std::span<const double> weights,
                                int ep) {
    const ModelConfig& config = spec.config;
    const std::vector<Range> heads = divide_heads(config, weights);

    // Heads come in coarse units, so the MLP shares make up the difference.
    const double query_bytes = bytes_per_index(spec, layers, Axis::query_head, config.heads);
    const double kv_bytes = bytes_per_index(spec, layers, Axis::kv_head, config.kv_heads);
    std::vector<double> held(heads.size());
    std::ranges::transform(heads, held.begin(), [&](Range range) {
        return range.size() * query_bytes + range.units(config.group_size()).size() * kv_bytes;
    });
    const double total = sum_of(held) + bytes_per_index(spec, layers, Axis::channel, 1);
    std::vector<double> room(held.size());
    for (size_t i = 0; i < room.size(); ++i)
        room[i] = std::max(1.0, total * weights[i] / sum_of(weights) - held[i]);

    int64_t granule = 32;
    for (const TensorSpec& tensor : spec.tensors) {
        if (tensor.role == Role::down) granule = std::max(granule, ggml_blck_size(tensor.type));
    }
    const std::vector<Range> channels =
        divide_axis(config.channels, granule, config.experts.count > 0 ? weights : room);
    const std::vector<Range> vocabulary = divide_axis(config.vocabulary, 32, weights);
    std::vector<Shard> shares(weights.size());
    for (size_t i = 0; i < shares.size(); ++i) shares[i] = {heads[i], channels[i], vocabulary[i]};
    if (config.experts.count > 0) divide_experts(config.experts, ep, granule, weights, shares);
    return shares;
}

std::string expert_obstacle(const ModelConfig& config, int tp, int ep, ExpertForm form) {
    const int64_t count = config.experts.count;
    if (count == 0 && (ep > 1 || form == ExpertForm::data_parallel_attention)) {
        return fmt::format("{} is impossible: {} has no experts. Use --tp {} alone",
                           ep > 1 ? fmt::format("--ep {}", ep) : "--ep-form split", config.name, tp);
    }
    // The divisor of tp that is nearest to ep, of those that leave each set of ranks an expert.
    int nearest = 1;
    for (int other = 2; other <= std::min<int64_t>(tp, count); ++other) {
        if (tp % other == 0 && std::abs(other - ep) <= std::abs(nearest - ep)) nearest = other;
    }
    if (nearest != ep) {
        return fmt::format("--ep {} is impossible: {}. The nearest is --tp {} --ep {}", ep,
                           ep > count ? fmt::format("{} has {}", config.name, counted(count, "expert"))
                                      : fmt::format("it must divide --tp, which is {}", tp),
                           tp, nearest);
    }
    if (form == ExpertForm::mirrored || (ep == tp && tp > 1)) return "";
    return fmt::format(
        "--ep-form split is impossible with --tp {} --ep {}: it needs several ranks, each with experts of "
        "its "
        "own. The nearest is {}",
        tp, ep, tp > 1 && tp <= count ? fmt::format("--ep {}", tp) : "--ep-form mirrored");
}

}  // namespace

std::vector<Range> apportion(int64_t units, std::span<const double> weights) {
    // Start just below the exact shares; each remaining unit goes where it raises the load least.
    const int64_t spare = units - std::ssize(weights);
    const double total = sum_of(weights);
    std::vector<int64_t> counts;
    std::priority_queue<std::pair<double, int64_t>> lightest;
    for (int64_t i = 0; i < std::ssize(weights); ++i) {
        counts.push_back(std::max<int64_t>(1, static_cast<int64_t>(spare * weights[i] / total)));
        lightest.emplace(-(counts[i] + 1) / weights[i], -i);
        units -= counts[i];
    }
    for (; units > 0; --units) {
        const int64_t i = -lightest.top().second;
        lightest.pop();
        lightest.emplace(-(++counts[i] + 1) / weights[i], -i);
    }
    std::vector<Range> ranges;
    for (const int64_t count : counts) {
        const int64_t begin = ranges.empty() ? 0 : ranges.back().end;
        ranges.push_back({begin, begin + count});
    }
    return ranges;
}

std::string split_obstacle(const ModelConfig& config, int tp, int pp, int ep, ExpertForm form) {
    const int64_t channels = config.experts.count > 0 ? config.experts.channels : config.channels;
    if (const int64_t most = std::min({config.heads, config.channels, channels, config.vocabulary});
        tp > (form == ExpertForm::data_parallel_attention ? config.vocabulary : most)) {
        return fmt::format(
            "--tp {} is impossible: every rank needs a head, and {} has {}. Use --tp {} or less, and --pp "
            "for the rest",
            tp, config.name, counted(config.heads, "head"), most);
    }
    if (pp > config.layers) {
        return fmt::format(
            "--pp {} is impossible: every stage needs a layer, and {} has {}. Use --pp {} or less, and --tp "
            "for the rest",
            pp, config.name, counted(config.layers, "layer"), config.layers);
    }
    return expert_obstacle(config, tp, ep, form);
}

std::vector<Stage> partition(const ModelSpec& spec, int tp, std::span<const double> weights, int ep,
                             ExpertForm form, double head_weight) {
    const int pp = static_cast<int>(weights.size()) / tp;
    if (const std::string obstacle = split_obstacle(spec.config, tp, pp, ep, form); !obstacle.empty())
        throw bad_input("{}", obstacle);
    std::vector<double> stage_weights(pp);
    for (int64_t stage = 0; stage < pp; ++stage)
        stage_weights[stage] = sum_of(weights.subspan(stage * tp, tp));
    std::vector<Stage> stages;
    for (const Range layers : divide_layers(spec, stage_weights, head_weight)) {
        const std::span<const double> own = weights.subspan(stages.size() * tp, tp);
        stages.push_back({layers, form == ExpertForm::data_parallel_attention
                                      ? divide_experts_only(spec.config, own)
                                      : divide_stage(spec, layers, own, ep)});
    }
    return stages;
}

}  // namespace inspan
