// Turns a program's operations into launches, for one step. Small operations launch nothing of their own:
// additions wait for the next norm, rotations and the norms of heads for attention, and biases, gates and
// padding join the product before them.
#pragma once

#include "backend/cuda/links.h"
#include "backend/cuda/workspace.h"

namespace inspan::cuda {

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

    static int width_of(const Operand& operand) { return static_cast<int>(operand.width); }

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
    void update_stream(AddNorm norm, Rows rows);

    // In lowering_exchanges.cpp.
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
