#include "sched/snapshots.h"

#include "sched/kv_pool.h"

namespace inspan {

void Snapshots::save(const SequenceState& state, int64_t position, Snapshot::Kind kind) {
    const auto tokens = std::span(state.tokens).first(position);
    auto same = std::ranges::find_if(all_, [&](const Snapshot& snapshot) {
        return snapshot.arena == state.arena && std::ranges::equal(snapshot.tokens, tokens);
    });
    if (same == all_.end()) {
        SequenceState saved{state.arena, {tokens.begin(), tokens.end()}, state.ring, state.slot};
        same = all_.insert(same, Snapshot{std::move(saved)});
    }
    same->kind = std::max(same->kind, kind);
    same->used = ++clock_;
    // Any number of them can share one ring, so slots alone do not bound them.
    if (std::ssize(all_) > most_) all_.erase(std::ranges::min_element(all_, {}, &Snapshot::worth));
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
        } else if (snapshot.kind != Snapshot::Kind::leftover) {
            if (snapshot.kind == Snapshot::Kind::turn) snapshot.kind = Snapshot::Kind::leftover;
            snapshot.used = now;
        }
    }
}

std::vector<Boundary> choose_boundaries(int64_t length, std::span<const int64_t> positions,
                                        int64_t few_tokens) {
    std::vector<Boundary> boundaries;
    for (const int64_t position : positions) {
        if (position >= few_tokens && position <= length)
            boundaries.push_back({position, position != positions.back()});
    }
    // The last token of a prompt always runs, so a prompt that comes again resumes before it. A chat has its
    // turn for that, and a second snapshot would displace the turn of another.
    if (boundaries.empty() && length - 1 >= few_tokens) boundaries.push_back({length - 1});
    return boundaries;
}

}  // namespace inspan
