#include "stage.h"

#include <gtest/gtest.h>

#include <thread>

namespace inspan::cuda::test {
namespace {

constexpr double deadline_s = 10;

bool all_are_peers(int cards) {
    for (int pair = 0; pair < cards * cards; ++pair) {
        const Gpu& other = gpu_of(pair / cards, pair / cards);
        if (!gpu_of(pair % cards, pair % cards).context().reach(other.context())) return false;
    }
    return true;
}

Links make_links(const StageShape& shape, const Gpu& gpu, Endpoint& endpoint) {
    const ModelSpec spec{.width = shape.width, .experts = {.active = shape.active_experts}};
    const Plan plan{
        .stages = {{.shards = std::vector<Shard>(shape.members)}},
        .capacity = {.batch_tokens = shape.batch_rows},
        .wire = shape.wire,
        .form = shape.active_experts > 0 ? ExpertForm::data_parallel_attention : ExpertForm::mirrored,
        .overlap_from = 2};
    std::vector<Range> experts(shape.members);
    for (int i = 0; i < shape.members; ++i) experts[i] = {shape.experts_of(i).begin, shape.experts_of(i).end};
    return {gpu, endpoint, shape.ranks(), LinkSizes(spec, plan), experts};
}

void connect(Links& links, const StageShape& shape, int member, const Nccl::Id& id) {
    links.set_deadline(deadline_s);
    if (shape.carrier == Carrier::nccl)
        return links.use_nccl(std::make_shared<Nccl>(id, member, shape.members));
    if (!links.connect(shape.carrier == Carrier::peer_memory ? Links::Path::peer_memory
                                                             : Links::Path::host_memory))
        throw failure("the driver withdrew peer access");
}

}  // namespace

Limit StageShape::limit(int rows) const {
    if (rows < least_narrowed_rows || wire == Wire::f32) return float_limit;
    if (wire == Wire::q8) return {"rows sent as q8", 2e-4};
    return carrier == Carrier::nccl ? Limit{"NCCL's sums of bf16", 1e-4} : Limit{"rows sent as bf16", 2e-5};
}

std::string StageShape::describe() const {
    return fmt::format("{} members, {}, {}, width {}", members,
                       std::array{"peer memory", "host memory", "NCCL"}[static_cast<int>(carrier)],
                       wire_name(wire), width);
}

std::vector<StageShape> usual_stages() {
    std::vector<StageShape> shapes;
    for (const auto& [members, width] : {std::pair{2, 301}, {3, 128}, {8, 70}}) {
        for (const Carrier carrier : {Carrier::peer_memory, Carrier::host_memory}) {
            for (const Wire wire : {Wire::f32, Wire::bf16, Wire::q8})
                shapes.push_back({members, carrier, wire, width});
        }
    }
    return shapes;
}

void Member::together(const std::function<void()>& issue) const {
    gpu.stream().wait();
    barrier.arrive_and_wait();
    issue();
    gpu.stream().wait();
    barrier.arrive_and_wait();
}

void run_stage(const StageShape& shape, const std::function<void(const Member&)>& work) {
    int cards = std::min(shape.members, static_cast<int>(list_gpus().size()));
    if (shape.carrier == Carrier::peer_memory && !all_are_peers(cards)) cards = 1;
    const Nccl::Id id = shape.carrier == Carrier::nccl ? Nccl::make_id() : Nccl::Id{};
    Mailboxes mailboxes(static_cast<int>(shape.ranks().end));
    std::barrier barrier(shape.members);
    const auto run_member = [&](int number) {
        SCOPED_TRACE(fmt::format("member {} of {}", number, shape.describe()));
        try {
            const Gpu& gpu = gpu_of(number % cards, number);
            Endpoint endpoint(mailboxes, static_cast<int>(shape.ranks().begin) + number);
            Links links = make_links(shape, gpu, endpoint);
            connect(links, shape, number, id);
            Arrays arrays(gpu);
            work({number, gpu, links, arrays, barrier});
            links.disconnect();
        } catch (const std::exception& error) {
            ADD_FAILURE() << error.what()
                          << "\nThe other members would wait for ever, so the tests end here.";
            std::fflush(stdout);
            std::_Exit(1);
        }
    };
    std::vector<std::jthread> threads(shape.members);
    for (int number = 0; number < shape.members; ++number) threads[number] = std::jthread(run_member, number);
}

}  // namespace inspan::cuda::test
