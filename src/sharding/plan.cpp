#include "sharding/plan.h"

#include "base/error.h"
#include "base/strings.h"

namespace inspan {
namespace {

template <class Item>
void check_cover(std::span<const Item> items, Range Item::* member, int64_t size, std::string_view what) {
    int64_t reached = 0;
    for (const Item& item : items) {
        const Range range = item.*member;
        reached = range.begin == reached && !range.empty() ? range.end : -1;
        if (reached < 0) break;
    }
    if (reached != size)
        throw bad_input("the plan does not cover the model's {} {} exactly once", size, what);
}

void check_experts(const ExpertConfig& experts, std::span<const Shard> shares, int ep) {
    std::vector<Shard> leaders;
    for (const size_t size = shares.size() / ep; !shares.empty(); shares = shares.subspan(size)) {
        leaders.push_back(shares.front());
        check_cover(shares.first(size), &Shard::expert_channels, experts.channels, "expert channels");
        if (std::ranges::count(shares.first(size), shares.front().experts, &Shard::experts) !=
            std::ssize(shares.first(size))) {
            throw bad_input("the plan gives different experts to ranks that divide their channels");
        }
    }
    check_cover<Shard>(leaders, &Shard::experts, experts.count, "experts");
}

// Of the ranks that work on the same tokens.
void check_dense_parts(const ModelConfig& config, std::span<const Shard> shares) {
    check_cover(shares, &Shard::query_heads, config.heads, "heads");
    check_cover(shares, &Shard::channels, config.channels, "MLP channels");
    if (const int64_t shared = config.experts.shared * config.experts.channels; shared > 0)
        check_cover(shares, &Shard::shared_channels, shared, "shared channels");
}

void check_capacity(const ModelConfig& config, const Capacity& capacity) {
    if (capacity.context < 1 || capacity.context > config.context) {
        throw bad_input("a context of {} tokens is impossible: {} handles 1 to {}", capacity.context,
                        config.name, config.context);
    }
    if (capacity.sequences < 1 || capacity.sequences > 65536 || capacity.batch_tokens < 1 ||
        capacity.batch_tokens > 65536) {
        throw bad_input("the number of sequences and the tokens of a step must each be from 1 to 65536");
    }
    if (capacity.outputs < 0 || capacity.outputs > 1 << 30)
        throw bad_input("the plan's 'outputs' cannot be {}", capacity.outputs);
    // Keys and values of 16 bits. Beyond this, sums of bytes would overflow.
    if (4.0 * config.layers * config.kv_heads * config.head_size * capacity.cells() > 0x1p60) {
        throw bad_input("a KV cache for {} of {} tokens would pass the limit of 1,024 PiB",
                        counted(capacity.sequences, "sequence"), capacity.context);
    }
    for (const int64_t size : {config.head_size, config.attended_size()}) {
        if (size % ggml_blck_size(capacity.cache_type) == 0) continue;
        throw bad_input(
            "a q8_0 cache needs a head size that is a multiple of 32, and this model's is {}; use f16", size);
    }
}

Json range_to_json(Range range) {
    return {range.begin, range.end};
}

Range range_from_json(const Fields& fields, std::string_view key) {
    const Json& pair = fields.list(key);
    if (pair.size() != 2) throw bad_input("{}: '{}' must be two whole numbers", fields.origin(), key);
    const auto bound = [&](size_t index) {
        return Fields(Json{{key, pair[index]}}, fields.origin()).integer(key);
    };
    const Range range{bound(0), bound(1)};
    if (range.begin < 0 || range.end < range.begin || range.end > INT32_MAX)
        throw bad_input("{}: '{}' cannot run from {} to {}", fields.origin(), key, range.begin, range.end);
    return range;
}

int degree_from_json(const Fields& fields, std::string_view key) {
    const int64_t degree = fields.integer(key);
    if (degree < 1 || degree > 1 << 16)
        throw bad_input("{}: '{}' must be from 1 to 65536, not {}", fields.origin(), key, degree);
    return static_cast<int>(degree);
}

// Only the ranges that the model has are checked against it, so the others must be empty.
void check_unused_parts(const ExpertConfig& experts, const Shard& share) {
    if ((experts.count == 0 && (!share.experts.empty() || !share.expert_channels.empty())) ||
        (experts.shared == 0 && !share.shared_channels.empty())) {
        throw bad_input("the plan gives a rank experts that the model does not have");
    }
}

}  // namespace

void check_plan(const ModelSpec& spec, const Plan& plan) {
    const ModelConfig& config = spec.config;
    check_capacity(config, plan.capacity);
    check_cover<Stage>(plan.stages, &Stage::layers, config.layers, "layers");
    for (const Stage& stage : plan.stages) {
        if (std::ssize(stage.shards) != plan.tp())
            throw bad_input("the plan's stages differ in their number of ranks");
        const size_t together = plan.tp() / std::max(plan.arenas(), 1);
        for (size_t first = 0; first < stage.shards.size(); first += together)
            check_dense_parts(config, std::span(stage.shards).subspan(first, together));
        check_cover<Shard>(stage.shards, &Shard::vocabulary, config.vocabulary, "tokens");
        if (plan.ep < 1 || plan.tp() % plan.ep != 0) throw bad_input("the plan's ep does not divide its tp");
        if (plan.form == ExpertForm::data_parallel_attention &&
            (plan.ep != plan.tp() || plan.ep > config.experts.count))
            throw bad_input("the plan splits sequences, but does not give each rank experts of its own");
        if (config.experts.count > 0) check_experts(config.experts, stage.shards, plan.ep);
        for (const Shard& share : stage.shards) {
            check_unused_parts(config.experts, share);
            const Range groups = share.query_heads.units(config.group_size());
            if (groups.size() > 1 && groups.scaled(config.group_size()) != share.query_heads) {
                throw bad_input("the plan gives a rank heads {} to {}, which straddle KV groups",
                                share.query_heads.begin, share.query_heads.end - 1);
            }
        }
    }
}

Json plan_to_json(const Plan& plan) {
    Json stages = Json::array();
    for (const Stage& stage : plan.stages) {
        Json shares = Json::array();
        for (const Shard& share : stage.shards) {
            shares.push_back({{"heads", range_to_json(share.query_heads)},
                              {"channels", range_to_json(share.channels)},
                              {"vocabulary", range_to_json(share.vocabulary)}});
            if (share.experts.empty()) continue;
            shares.back().update({{"experts", range_to_json(share.experts)},
                                  {"expert_channels", range_to_json(share.expert_channels)},
                                  {"shared_channels", range_to_json(share.shared_channels)}});
        }
        stages.push_back({{"layers", range_to_json(stage.layers)}, {"shares", shares}});
    }
    return {{"tp", plan.tp()},
            {"pp", plan.pp()},
            {"ep", plan.ep},
            {"ep_form", form_name(plan.form)},
            {"dp", plan.dp},
            {"stages", stages},
            {"context", plan.capacity.context},
            {"sequences", plan.capacity.sequences},
            {"outputs", plan.capacity.outputs},
            {"batch_tokens", plan.capacity.batch_tokens},
            {"cache_type", ggml_type_name(plan.capacity.cache_type)},
            {"overlap_from", plan.overlap_from},
            {"wire", wire_name(plan.wire)}};
}

Plan plan_from_json(const Fields& json) {
    Plan plan;
    for (const Json& entry : json.list("stages")) {
        const Fields fields(entry, json.origin());
        Stage& stage = plan.stages.emplace_back(range_from_json(fields, "layers"));
        for (const Json& item : fields.list("shares")) {
            const Fields share(item, json.origin());
            stage.shards.push_back({range_from_json(share, "heads"), range_from_json(share, "channels"),
                                    range_from_json(share, "vocabulary")});
            if (!share.has("experts")) continue;
            stage.shards.back().experts = range_from_json(share, "experts");
            stage.shards.back().expert_channels = range_from_json(share, "expert_channels");
            stage.shards.back().shared_channels = range_from_json(share, "shared_channels");
        }
    }
    plan.capacity = {json.integer("context"), json.integer("sequences"), json.integer("batch_tokens"),
                     cache_type_named(json.text("cache_type")), json.integer("outputs", 0)};
    plan.wire = wire_named(json.text("wire"));
    plan.form = form_named(json.text("ep_form", "mirrored"));
    if (plan.form == ExpertForm::mirrored) plan.overlap_from = json.integer("overlap_from", 0);
    plan.ep = degree_from_json(json, "ep");
    plan.dp = degree_from_json(json, "dp");
    return plan;
}

std::string describe_split(const Plan& plan) {
    std::vector<std::string> parts;
    if (plan.form == ExpertForm::data_parallel_attention) {
        parts.push_back(fmt::format("expert {} (sequences split)", plan.ep));
    } else if (plan.tp() > 1) {
        parts.push_back(fmt::format("tensor {}", plan.tp()) +
                        (plan.ep > 1 ? fmt::format(" (expert {})", plan.ep) : ""));
    }
    if (plan.pp() > 1) parts.push_back(fmt::format("pipeline {}", plan.pp()));
    if (plan.dp > 1) parts.push_back(fmt::format("data {}", plan.dp));
    return parts.empty() ? "one device" : fmt::format("{}", fmt::join(parts, " × "));
}

void save_plan(const Path& path, const ModelSpec& spec, const Plan& plan) {
    const Json model = {{"name", spec.config.name}, {"parameters", spec.parameters()}};
    write_saved(path, "plan", 1, {{"model", model}, {"plan", plan_to_json(plan)}});
}

Plan load_plan(const Path& path, const ModelSpec& spec) {
    const Json json = parse_saved(read_text(path, 16 * mebibyte), path.string(), "plan", 1);
    const Fields file(json, path.string());
    if (file.object("model").integer("parameters") != spec.parameters()) {
        throw bad_input("{} is a plan for {}, and {} has another shape", path.string(),
                        file.object("model").text("name"), spec.config.name);
    }
    const Fields saved = file.object("plan");
    Plan plan = plan_from_json(saved);
    check_plan(spec, plan);
    if (saved.integer("tp", plan.tp()) != plan.tp() || saved.integer("pp", plan.pp()) != plan.pp()) {
        throw bad_input("{}: its 'tp' and 'pp' disagree with its stages; save it again with `inspan plan`",
                        path.string());
    }
    return plan;
}

ExpertForm form_named(std::string_view name) {
    for (const ExpertForm form : {ExpertForm::mirrored, ExpertForm::data_parallel_attention}) {
        if (lower(name) == form_name(form)) return form;
    }
    throw bad_input("unknown form of expert parallelism '{:.40}'; use mirrored or split", name);
}

Wire wire_named(std::string_view name) {
    for (const Wire wire : {Wire::f32, Wire::bf16, Wire::q8}) {
        if (lower(name) == wire_name(wire)) return wire;
    }
    throw bad_input("unknown wire format '{}'; use f32, bf16 or q8", name);
}

ggml_type cache_type_named(std::string_view name) {
    for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0}) {
        if (lower(name) == ggml_type_name(type)) return type;
    }
    throw bad_input("unknown cache type '{}'; use f16 or q8_0", name);
}

}  // namespace inspan
