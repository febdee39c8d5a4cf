// The rings and recurrent states that are kept for later prompts, and what each of them is worth.
#pragma once

#include <list>
#include <span>

#include "base/batch.h"

namespace inspan {

// What a sequence has besides its pages. Several may name one ring or slot, until one of them writes to it.
struct SequenceState {
    struct Draft {
        Token token;
        int32_t slot;  // has the recurrent state after it
    };

    int64_t arena = 0;
    std::vector<Token> tokens;  // that made the state, or will have when the steps in flight end
    int32_t ring = -1;          // -1 before the first token, or if the model has none
    int32_t slot = -1;          // of the recurrent state; likewise
    std::vector<Draft> drafts;  // in flight, after `tokens`
};

// A position from which a later prompt is likely to go on.
struct Boundary {
    int64_t position = 0;
    bool shared = false;  // by many prompts; otherwise it serves only the next turn of one chat
};

struct Snapshot : SequenceState {
    // A leftover is where a sequence happened to end, or a turn that its chat has gone past.
    enum class Kind { leftover, turn, shared };
    // The least goes first: leftovers before all others, and then the least recently used.
    using Worth = std::pair<bool, int64_t>;

    Kind kind = Kind::leftover;
    int64_t used = 0;         // when, counting from 1
    bool is_passed = false;   // its chat has gone on from it, or from an earlier turn
    bool is_pending = false;  // the step that makes it is still being put together

    Worth worth() const { return {kind != Kind::leftover, used}; }
};

class Snapshots {
public:
    explicit Snapshots(int64_t most) : most_(most) {}

    // Keeps the first `position` tokens of the state, whose ring and slot must be right for them.
    void save(const SequenceState& state, int64_t position, Snapshot::Kind kind, bool is_pending);
    void end_step();
    // Notes that a sequence has used the snapshots on its way. `boundaries` are its own, the least important
    // first.
    void refresh(const SequenceState& state, std::span<const Boundary> boundaries);
    // Both return what they remove.
    std::list<Snapshot> take_if(const auto& predicate) {
        std::list<Snapshot> taken;
        for (auto next = all_.begin(); next != all_.end();) {
            if (const auto each = next++; predicate(*each)) taken.splice(taken.end(), all_, each);
        }
        return taken;
    }
    // Any number of them can share one ring, so slots alone do not bound them.
    std::list<Snapshot> take_surplus();

    const std::list<Snapshot>& all() const { return all_; }

private:
    void pass(const Snapshot& turn);

    int64_t most_;
    std::list<Snapshot> all_;
    int64_t clock_ = 0;
};

// For a prompt of `length` tokens whose messages have these rising `positions`. The least important come
// first.
std::vector<Boundary> choose_boundaries(int64_t length, std::span<const int64_t> positions,
                                        int64_t few_tokens);

}  // namespace inspan
