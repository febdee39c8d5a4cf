#include "sched/snapshots.h"

#include "sched/kv_pool.h"

namespace inspan {

void Snapshots::save(const SequenceState& state, int64_t position, Snapshot::Kind kind, bool is_pending) {
    const auto tokens = std::span(state.tokens).first(position);
    auto same = std::ranges::find_if(all_, [&](const Snapshot& snapshot) {
        return snapshot.arena == state.arena && std::ranges::equal(snapshot.tokens, tokens);
    });
    if (same == all_.end()) {
        SequenceState saved{state.arena, {tokens.begin(), tokens.end()}, state.ring, state.slot};
        same = all_.insert(same, Snapshot{std::move(saved)});
        same->is_pending = is_pending;
    }
    same->kind = std::max(same->kind, kind);
    same->used = ++clock_;
    same->is_passed = false;
}

void Snapshots::end_step() {
    for (Snapshot& snapshot : all_) snapshot.is_pending = false;
}

std::list<Snapshot> Snapshots::take_surplus() {
    std::list<Snapshot> taken;
    if (std::ssize(all_) > most_)
        taken.splice(taken.end(), all_, std::ranges::min_element(all_, {}, &Snapshot::worth));
    return taken;
}

// The answers to a turn are passed with it, whether or not the chat has repeated them.
void Snapshots::pass(const Snapshot& turn) {
    for (Snapshot& snapshot : all_) {
        if (snapshot.kind == Snapshot::Kind::leftover && starts_with(snapshot.tokens, turn.tokens))
            snapshot.is_passed = true;
    }
}

void Snapshots::refresh(const SequenceState& state, std::span<const Boundary> boundaries) {
    const int64_t now = ++clock_;
    clock_ += std::ssize(boundaries);
    for (Snapshot& snapshot : all_) {
        const int64_t position = std::ssize(snapshot.tokens);
        if (snapshot.arena != state.arena || common_start(snapshot.tokens, state.tokens) < position) continue;
        const auto own = std::ranges::find(boundaries, position, &Boundary::position);
        if (own != boundaries.end()) {
            snapshot.used = now + 1 + (own - boundaries.begin());
        } else if (snapshot.kind == Snapshot::Kind::leftover) {
            snapshot.is_passed = true;
        } else {
            snapshot.used = now;
            if (snapshot.kind == Snapshot::Kind::shared) continue;
            snapshot.kind = Snapshot::Kind::leftover;
            pass(snapshot);
        }
    }
}

std::vector<Boundary> choose_boundaries(int64_t length, std::span<const int64_t> positions,
                                        int64_t few_tokens) {
    std::vector<Boundary> boundaries;
    for (const int64_t position : positions) {
        if (position >= few_tokens && position <= length)
            boundaries.push_back({position, position == positions.front() && positions.size() > 1});
    }
    // The last token of a prompt always runs, so a prompt that comes again resumes before it. A chat has its
    // turn for that, and a second snapshot would displace the turn of another.
    if (boundaries.empty() && length - 1 >= few_tokens) boundaries.push_back({length - 1});
    return boundaries;
}

}  // namespace inspan
