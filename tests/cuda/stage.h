// Runs the ranks of a stage, each on a thread, with Links between their GPUs.
#pragma once

#include <barrier>

#include "backend/cuda/links.h"
#include "comparisons.h"

namespace inspan::cuda::test {

enum class Carrier { peer_memory, host_memory, nccl };

struct StageShape {
    int members;
    Carrier carrier;
    Wire wire = Wire::f32;
    int width = 100;
    int batch_rows = 64;
    int active_experts = 0;  // if not 0, sequences are split

    // It is the second stage, so that a rank's number is not its member's.
    Range ranks() const { return {members, 2 * members}; }
    int experts() const { return 2 * members; }
    ExpertRange experts_of(int member) const { return {2 * member, 2 * member + 2}; }
    // For rows that were sent among that many.
    Limit limit(int rows) const;
    std::string describe() const;
};

// Each of 2, 3 and 8 members through both kinds of memory, with each wire.
std::vector<StageShape> usual_stages();

struct Member {
    int number;
    const Gpu& gpu;
    Links& links;
    Arrays& arrays;
    std::barrier<>& barrier;

    // Issues work, and waits for it. Nothing may be allocated or freed meanwhile, by any member: the driver
    // could wait for a kernel which waits for that member.
    void together(const std::function<void()>& issue) const;
};

// The members take the cards in turn. For peer memory they share the first, unless all can reach each other.
void run_stage(const StageShape& shape, const std::function<void(const Member&)>& work);

}  // namespace inspan::cuda::test
