// The bookkeeping of rings and recurrent states: which slot each sequence uses, and where a prefix can
// resume.
//
// Taking a snapshot, or resuming from one, only names the same slots again. Whoever is about to overwrite
// what another still needs moves to the cheapest slot, which may be the one it has. So a snapshot never keeps
// a sequence out, and an arena can run as many sequences as it has slots.
#pragma once

#include <map>
#include <optional>

#include "sched/kv_pool.h"
#include "sched/limits.h"
#include "sched/snapshots.h"

namespace inspan {

// For a model that has only pages, it refuses nothing and leaves runs whole.
class StatePool {
public:
    explicit StatePool(const SchedulerLimits& limits);

    bool has_room(int64_t arena) const;
    // The length of the longest start of `tokens` from which a sequence can go on.
    int64_t resumable(int64_t arena, std::span<const Token> tokens) const;
    // Needs room, and a `prefix` that is resumable.
    void start(RequestId id, int64_t arena, std::span<const Token> prefix, std::vector<Boundary> boundaries);
    // Another prompt parts from this one at `position`. A boundary up to `slack` tokens earlier will do.
    void expect_fork(RequestId id, int64_t position, int64_t slack);
    void release(RequestId id);
    // Drops the snapshots whose pages are gone.
    void follow(KvPool& pool);

    void begin_step();
    // Once in a step, before any run of the sequence. `tokens` counts the drafts too.
    void reserve_ring(RequestId id, int64_t tokens, std::vector<RingCopy>& copies);
    // Runs for the sequence's next tokens, with their slots; they are cut at boundaries. If a slot is not
    // free before the next step, they stop short, though the step's first sequence always gets on.
    std::vector<Run> advance(RequestId id, std::span<const Token> tokens);

    int64_t room_for_drafts(RequestId id) const;
    // Needs room. The run follows the sequence's last one in this step.
    std::optional<Run> add_draft(RequestId id, Token token);
    // Accepts the first draft that is left, or rejects them all.
    void settle_draft(RequestId id, bool accepted);

    const std::list<Snapshot>& snapshots() const { return snapshots_.all(); }

private:
    struct Running : SequenceState {
        std::vector<Boundary> boundaries;
    };
    struct Source {
        const SequenceState* state = nullptr;
        int64_t position = 0;
    };
    // Of a slot to write to. The least is taken.
    struct Cost {
        bool held = false;  // by a running sequence
        Snapshot::Worth lost;
        bool waits = false;
        bool moves = false;

        auto operator<=>(const Cost&) const = default;
    };
    using Kind = int32_t SequenceState::*;

    int64_t window_start(int64_t position) const {
        return std::max<int64_t>(0, position - limits_.window + 1);
    }
    bool can_resume(const SequenceState& state, int64_t position) const;
    Source best_source(int64_t arena, std::span<const Token> tokens) const;
    void save_boundaries(const Running& sequence, int64_t from);
    std::vector<Cost> costs_for(const Running& sequence, Kind kind, const auto& is_hurt) const;
    std::optional<int32_t> claim_slot(const Running& sequence, bool may_stay, bool is_writing);

    SchedulerLimits limits_;
    std::map<RequestId, Running> running_;
    Snapshots snapshots_;
    std::vector<int64_t> oldest_;  // for each ring, the first position that has not been overwritten
    std::vector<bool> in_step_;    // for each recurrent slot, whether this step reads or writes it
    int64_t evictions_ = 0;        // of pages, when they were last followed
};

}  // namespace inspan
