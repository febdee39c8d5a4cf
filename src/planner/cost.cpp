#include "planner/cost.h"

#include <cmath>

#include "planner/traffic.h"
#include "sharding/cuda_memory.h"

namespace inspan {
namespace {

// Reading and computing overlap, but not perfectly: together they take the p-norm of their times.
Cost overlapped(double memory_s, double compute_s, double power) {
    const double memory = std::pow(memory_s, power);
    const double both = memory + std::pow(compute_s, power);
    if (both == 0) return {};
    const double total = std::pow(both, 1 / power);
    return {total * memory / both, total * (1 - memory / both)};
}

// The part of the step that its busiest rank takes through attention and the dense weights.
StepShape own_part(const Plan& plan, const StepShape& step) {
    if (plan.arenas() == 1) return step;
    const double part = std::min(1.0, std::ceil(step.sequences / plan.arenas()) / step.sequences);
    return {part * step.tokens, part * step.outputs, part * step.sequences, step.context, step.busy};
}

// One kind of a rank's products in a step: the part of them that is read, and the tokens for each.
struct Use {
    const Products& products;
    double part;
    double tokens;
    bool by_experts = false;
};

// Fewer rows than one stand for steps of which only some have a row.
Use dense_use(const Products& products, double rows) {
    return {products, std::min(rows, 1.0), std::max(rows, 1.0)};
}

// In each layer the stage waits for the rank whose experts were chosen most.
Use expert_use(const Products& products, const Routing& experts, int64_t held, int ep, double rows) {
    if (products.weights == 0) return {products, 0, 0};
    const double tokens = std::max(rows, 1.0);
    const double chance = static_cast<double>(experts.active) / experts.count;
    const double touched = 1 - std::pow(1 - chance, tokens);
    const double part = std::min(1.0, touched * imbalance(touched * held, ep));
    return {products, part * std::min(rows, 1.0),
            tokens * chance * imbalance(tokens * chance * held, ep) / part, true};
}

std::array<Use, 5> uses_of(const Work& work, const ModelSpec& spec, const Plan& plan, const StepShape& step) {
    const StepShape own = own_part(plan, step);
    const Routing& experts = spec.experts;
    return {dense_use(work.all.dense, own.tokens), dense_use(work.outputs.dense, own.outputs),
            dense_use(work.gathered, step.outputs),
            expert_use(work.all.experts, experts, work.held_experts, plan.ep, step.tokens),
            expert_use(work.outputs.experts, experts, work.held_experts, plan.ep, step.outputs)};
}

double touched_values(const Work& work, const Plan& plan, const StepShape& step) {
    const StepShape own = own_part(plan, step);
    return work.all.values * own.tokens + work.outputs.values * own.outputs +
           work.all.expert_values * step.tokens + work.outputs.expert_values * step.outputs;
}

struct StateUse {
    double bytes = 0;
    double multiplications = 0;
};

// Engines that are not built on ggml expand a latent cache before a batch attends to it. A recurrent state is
// read and written once for each sequence.
StateUse state_use(const Work& work, const Engine& engine, const StepShape& step) {
    const bool expands = !engine.uses_ggml && step.tokens > step.sequences;
    StateUse use{2 * step.sequences * work.recurrent_bytes, step.tokens * work.recurrent_multiplications};
    for (const auto& [window, load] : work.attention) {
        const double seen = window > 0 ? std::min<double>(window, step.context) : step.context;
        use.bytes += step.sequences * seen * load.cell_bytes;
        use.multiplications +=
            step.tokens * seen * (expands ? load.expanded_multiplications : load.multiplications);
    }
    return use;
}

Cost catalog_cost(const Setting& setting, const Plan& plan, const StageModel::Worker& worker,
                  const StepShape& step, bool stops_at_host) {
    const Engine& engine = setting.engine;
    const auto& [device, work] = worker;
    const auto found = engine.families.find(device->family);
    const FamilyFactors family = found == engine.families.end() ? FamilyFactors{} : found->second;
    const double read_rate =
        device->bandwidth *
        std::min(1.0, family.read * engine[device->has_hbm ? Constant::hbm_read : Constant::gddr_read]);
    const double matrix = std::min(1.0, family.matrix * engine[Constant::matrix]);
    const double plain_rate = matrix * (engine.half_sums ? device->half_flops : device->flops);

    const StepShape own = own_part(plan, step);
    Cost cost;
    for (const auto& [products, part, tokens, by_experts] : uses_of(work, setting.spec, plan, step)) {
        if (products.weights == 0) continue;
        // Narrow weights must be unpacked, unless the device multiplies them as they are.
        const bool narrow = products.bytes < 1.5 * products.weights;
        const bool native = narrow && setting.spec.eight_bit_products && device->fp8_flops > 0;
        const double reading =
            narrow && !native
                ? engine[device->has_hbm ? Constant::narrow_hbm_read : Constant::narrow_gddr_read]
                : 1;
        double rate = native ? matrix * device->fp8_flops * engine[Constant::fp8_matrix]
                             : plain_rate * (narrow ? engine[Constant::narrow_matrix] : 1);
        if (by_experts) rate *= engine[Constant::expert_matrix];
        cost.add(overlapped(products.bytes / (read_rate * reading), 2 * products.weights * tokens / rate, 2),
                 part);
    }
    const StateUse state = state_use(work, engine, own);
    cost.add(overlapped(state.bytes / (device->bandwidth * engine[Constant::cache_read]),
                        2 * state.multiplications / (matrix * device->flops), 2));
    // Norms, sums and the like are bound by memory, and each value is written once and read once.
    cost.memory += 2 * engine.activation_bytes * touched_values(work, plan, step) / read_rate;
    cost.overhead =
        1e-6 *
        (work.layers * (engine[Constant::layer_us] + (plan.tp() - 1) * engine[Constant::launch_us]) +
         work.expert_layers * engine[Constant::expert_layer_us] +
         (work.reductions() + 2 * work.dispatches()) * (stops_at_host ? engine[Constant::reduce_us] : 0) +
         (engine[Constant::step_us] + step.outputs * engine[Constant::sequence_us]) / plan.pp());
    return cost;
}

const MeasuredSpeed::Product& product_speed(const MeasuredSpeed& speed, ggml_type type) {
    for (const char* name : {ggml_type_name(type), ggml_is_quantized(type) ? "other" : "f16"}) {
        if (const auto found = speed.products.find(name); found != speed.products.end()) return found->second;
    }
    return speed.products.at("f16");
}

Cost measured_cost(const Setting& setting, const Plan& plan, const StageModel::Worker& worker,
                   const StepShape& step) {
    const MeasuredSpeed& speed = worker.device->measured;
    const Work& work = worker.work;
    const double others = speed.crowd - 1;
    const double crowd = others > 0 ? std::min(1.0, (step.busy - 1) / others) : 0;
    const double slower_read = 1 + (speed.crowded_read - 1) * crowd;
    const double slower_compute = 1 + (speed.crowded_compute - 1) * crowd;
    // Whether weights stay in a cache between steps depends on all of them together, in every stage.
    const double held = work.weight_bytes();
    const double byte_s = slower_read * speed.read.seconds(held * plan.pp()) / (held * plan.pp());

    const StepShape own = own_part(plan, step);
    Cost cost;
    for (const auto& [products, part, tokens, by_experts] : uses_of(work, setting.spec, plan, step)) {
        double compute_s = 0;
        for (const auto& [type, weights] : products.weights_by_type) {
            const MeasuredSpeed::Product& rates = product_speed(speed, type);
            compute_s +=
                weights * std::max(tokens / rates.batch, 1 / rates.single + (tokens - 1) * 0.9 / rates.batch);
        }
        cost.add(overlapped(products.bytes * byte_s, compute_s * slower_compute, 4), part);
    }
    const StateUse state = state_use(work, setting.engine, own);
    cost.add(overlapped(slower_read * state.bytes / speed.cache_read,
                        slower_compute * state.multiplications / speed.attention, 4));
    cost.compute += slower_compute * touched_values(work, plan, step) / speed.values;
    cost.overhead =
        (worker.device->runs_our_cuda() ? work.cuda_kernels : work.ops) * speed.op_s + speed.step_s;
    return cost;
}

void add_exchanges(Cost& cost, const Curve& curve, double bytes, double count) {
    cost.link_latency += count * curve.latency();
    cost.link_bandwidth += count * (curve.seconds(bytes) - curve.latency());
}

// Each takes as long as the rank that sends the most rows, or the one that receives the most.
void add_transfers(Cost& cost, const Routing& experts, const Plan& plan, const StageModel& model,
                   const StepShape& step, double row_bytes) {
    const Work& work = model.workers[0].work;
    const StepShape own = own_part(plan, step);
    const double others = plan.tp() - 1;
    const auto add = [&](double own_rows, double stage_rows, double chance, double count) {
        const double rows = std::max(stage_rows, 1.0);
        const double sent = std::max(own_rows, 1.0) * chance * others;
        const double received =
            std::min(rows, rows * chance * imbalance(rows * chance, plan.ep)) * others / plan.tp();
        const double bytes = std::max(sent, received) * row_bytes;
        add_exchanges(cost, model.staging, bytes, count * std::min(stage_rows, 1.0));
        add_exchanges(cost, model.network, bytes * model.remote_part, count * std::min(stage_rows, 1.0));
    };
    const double chance = visit_chance(experts, work.held_experts);
    add(own.tokens, step.tokens, chance, 2.0 * work.all.dispatches);
    add(own.outputs, step.outputs, chance, 2.0 * work.outputs.dispatches);
    if (work.gathered.weights > 0) add(own.outputs, step.outputs, 1, 1);
}

// A row on its way through host memory. Within one host, only a GPU's own link limits it.
double host_row_bytes(const Setting& setting, const Plan& plan, const StageModel& model, Wire on_own_link) {
    const int64_t width = setting.spec.width;
    const bool rounds = model.workers[0].device->is_cpu || setting.topology.hosts() > 1;
    return static_cast<double>(setting.engine.is_inspan()
                                   ? wire_bytes(rounds ? plan.wire : on_own_link, width)
                                   : setting.engine.activation_bytes * width);
}

double device_row_bytes(const Setting& setting, const Plan& plan, double rows) {
    return cuda::LinkSizes(setting.spec, plan).row_bytes(static_cast<int64_t>(rows));
}

double summed_row_bytes(const Setting& setting, const Plan& plan, const StageModel& model, double rows) {
    if (!model.sums_on_devices)
        return host_row_bytes(setting, plan, model,
                              wire_for(plan.narrows_on_ggml() ? Wire::bf16 : Wire::f32, rows));
    // The catalog's curve is a ring's, and NCCL has no q8. Fetching all other terms moves tp / 2 times as
    // much.
    const bool lacks_ring = wire_for(plan.wire, rows) == Wire::q8 && !model.workers[0].device->link.measured;
    return device_row_bytes(setting, plan, rows) * (lacks_ring ? plan.tp() / 2.0 : 1);
}

Cost plain_stage_cost(const Setting& setting, const Layout& layout, size_t stage, const StepShape& step) {
    const StageModel& model = layout.stages[stage];
    Cost cost;
    for (const StageModel::Worker& worker : model.workers) {
        const Cost own = worker.device->is_measured()
                             ? measured_cost(setting, layout.plan, worker, step)
                             : catalog_cost(setting, layout.plan, worker, step, !model.sums_on_devices);
        if (own.total() > cost.total()) cost = own;
    }
    const Plan& plan = layout.plan;
    const Work& work = model.workers[0].work;
    const double row_bytes = host_row_bytes(setting, plan, model, Wire::f32);
    const double reduced_bytes =
        summed_row_bytes(setting, plan, model, step.tokens) / setting.engine[Constant::reduce_rate];
    add_exchanges(cost, model.reduce, step.tokens * reduced_bytes, work.all.reductions);
    add_exchanges(cost, model.reduce, std::max(step.outputs, 1.0) * reduced_bytes,
                  work.outputs.reductions * std::min(step.outputs, 1.0));
    add_exchanges(cost, model.reduce, step.tokens * wire_bytes(Wire::f32, work.exact_width),
                  work.all.exact_reductions);
    add_exchanges(cost, model.handoff, own_part(plan, step).tokens * row_bytes, 1);
    if (plan.form == ExpertForm::data_parallel_attention) {
        add_transfers(cost, setting.spec.experts, plan, model, step,
                      model.sums_on_devices ? device_row_bytes(setting, plan, step.tokens) : row_bytes);
    } else if (const DeviceSpec& device = *model.workers[0].device;
               setting.engine.is_inspan() && plan.ep > 1 && device.backend == backends::ggml) {
        // The host reads the routes, to list the visits to each GPU's experts.
        cost.link_latency += work.expert_layers * device.link.latency();
    }
    return cost;
}

// A CPU that waits for another host's term fetches weights, for as long as the cache has room. They are then
// multiplied in about two fifths of the time.
Cost with_reading_ahead(const Setting& setting, const Layout& layout, size_t stage, Cost cost) {
    const auto& [device, work] = layout.stages[stage].workers[0];
    if (!device->is_cpu || !layout.stages[stage].spans_hosts) return cost;
    constexpr double longest_fetch_s = 400e-6;
    const double fetching_s = std::min((1 - setting.topology.network.busy) * cost.link_bandwidth,
                                       longest_fetch_s * static_cast<double>(work.reductions()));
    cost.link_bandwidth -= 0.6 * fetching_s * cost.memory / (cost.memory + cost.compute);
    return cost;
}

}  // namespace

Cost& Cost::add(const Cost& other, double times) {
    memory += times * other.memory;
    compute += times * other.compute;
    link_latency += times * other.link_latency;
    link_bandwidth += times * other.link_bandwidth;
    overhead += times * other.overhead;
    return *this;
}

Cost stage_cost(const Setting& setting, const Layout& layout, size_t stage, const StepShape& step) {
    if (!layout.runs_in_halves(stage, step.tokens))
        return with_reading_ahead(setting, layout, stage, plain_stage_cost(setting, layout, stage, step));
    const StepShape half{step.tokens / 2, step.outputs / 2, std::max(step.sequences / 2, 1.0), step.context,
                         step.busy};
    Cost cost = Cost().add(plain_stage_cost(setting, layout, stage, half), 2);
    // Attention's turns are shorter than the MLP's, so only a part of the work has a sum to hide. What the
    // thread itself spends on each exchange, which is about its latency, stays.
    constexpr double hiding_part = 0.7;
    const double hidden_s = hiding_part * (cost.memory + cost.compute);
    // A CPU cannot compute while it drives the network.
    const double staying =
        layout.stages[stage].workers[0].device->is_cpu ? setting.topology.network.busy : 0.1;
    cost.link_bandwidth = std::max(cost.link_bandwidth - hidden_s, staying * cost.link_bandwidth);
    return cost;
}

}  // namespace inspan
