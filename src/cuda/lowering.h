// Turns a program's operations into launches, for one step. Small operations launch nothing of their own:
// additions wait for the next norm, rotations and the norms of heads for attention, and biases, gates and
// padding join the product before them.
#pragma once

#include "cuda/links.h"
#include "cuda/resident.h"
#include "cuda/step_inputs.h"

namespace inspan::cuda {

// What one half of a step, or a whole one, has for itself.
struct Workspace {
    Workspace(std::shared_ptr<const Resident> resident, int half);

    const Memory& buffer(Buffer which) const;
    float* floats(const Operand& operand) const {
        return buffer(*buffer_of(operand.value, operand.rows)).at<float>();
    }

    const std::shared_ptr<const Resident> resident;
    const int half;
    StepInputs inputs;
    std::array<Memory, own_buffers> buffers;
    std::vector<Op> ops;  // of all segments
};

class Lowering {
public:
    // Without `links`, the caller exchanges floats through the host between segments.
    Lowering(const Workspace& workspace, Links* links);

    // Launches all up to the end of the segment, and starts its exchange. It must have one, or be the last.
    void run_to(size_t segment);
    // The host has replaced an operand's floats.
    void take_upload(const Operand& operand, int64_t rows);

    const int* count_of(Rows rows) const;
    int64_t most(Rows rows) const;

private:
    struct Input {
        Operand operand;
        Activations activations;
        int lead = 0;
    };

    const Op* take(Op::Kind kind);
    void lower(const Op& op);
    void normalize(const Op& op);
    void multiply(const Op& first);
    void multiply_heads(const Op& op);
    void attend(const Op& op);
    void route(const Op& op);
    void experts(const Op& op);
    void add(const Op& op);

    Input& announce(Operand operand, int64_t rows_per_token = 1);
    Activations input_of(const Operand& operand);
    Routes routes_of(Rows rows) const;
    void update_stream(AddNorm launch, Rows rows);
    void gather_term(const Operand& term);
    void reduce(const Operand& term);
    void send(const SendRows& launch, int64_t rows);
    void transfer(const Transfer& transfer);
    void transfer_through_host(const Transfer& transfer);
    Exchange next_exchange(Rows rows);

    const Workspace& workspace_;
    const Resident& resident_;
    const Gpu& gpu_;
    const RankProgram& program_;
    const ModelConfig& config_;
    const StepInputs& inputs_;
    Links* const links_;
    const uint32_t first_exchange_;
    size_t next_segment_ = 0;
    size_t next_op_ = 0;
    size_t end_op_ = 0;

    std::array<Input, 2> prepared_{};  // the normed stream, and any other
    AddNorm pending_{};                // what the next norm of the stream must do first
    bool sum_under_way_ = false;
    std::array<const float*, value_count> head_norms_{};
    Heads absorbed_{};  // the queries of latent attention
    Rows dispatched_ = Rows::all;
    Exchange dispatch_{};
    int64_t received_ = 0;
};

}  // namespace inspan::cuda
