// A RankProgram summed up into the few quantities that its time depends on.
#pragma once

#include <map>

#include "sharding/program.h"

namespace inspan {

struct Products {
    double bytes = 0;
    double weights = 0;
    std::map<ggml_type, double> weights_by_type;
};

// What one kind of row passes through.
struct RowWork {
    Products dense;
    Products experts;  // all that the rank holds
    // Floats that the operations between products touch, for each of the rank's rows and each of the stage's.
    double values = 0;
    double expert_values = 0;
    int64_t reductions = 0;
    int64_t dispatches = 0;  // of tokens to other ranks' experts, each with its return
};

struct Work {
    RowWork all;
    RowWork outputs;    // only tokens whose logits are wanted
    Products gathered;  // the output head, where sequences are split
    int64_t ops = 0;
    int64_t cuda_kernels = 0;  // that our CUDA backend fuses those into, in a small step
    int64_t layers = 0;
    int64_t expert_layers = 0;
    int64_t held_experts = 0;
    Bytes kv_bytes_per_cell = 0;
    // For one token and one earlier position: on the cache as it is, and with a latent one expanded first.
    double attention_multiplications = 0;
    double expanded_attention_multiplications = 0;

    int64_t reductions() const { return all.reductions + outputs.reductions; }
    int64_t dispatches() const { return all.dispatches + outputs.dispatches; }
    double weight_bytes() const {
        return all.dense.bytes + all.experts.bytes + outputs.dense.bytes + outputs.experts.bytes +
               gathered.bytes;
    }
};

Work work_of(const ModelSpec& spec, const RankProgram& program, const Shard& share);

}  // namespace inspan
