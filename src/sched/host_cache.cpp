#include "sched/host_cache.h"

#include <ranges>
#include <utility>

#include "sched/kv_pool.h"

namespace inspan {
namespace {

// Each prompt is compared with all of them, and a tiny model's would take too long to fill the memory.
constexpr size_t most_saved_snapshots = 1024;

// The tokens count too, so that a model without pages cannot keep any number of them.
Bytes with_tokens(Bytes bytes, std::span<const Token> tokens) {
    return bytes + static_cast<Bytes>(tokens.size_bytes());
}

}  // namespace

HostCache::Chain HostCache::find_pages(int64_t arena, std::span<const Token> tokens) const {
    Chain chain;
    for (int64_t parent = root(arena);; parent = chain.pages.back()->id) {
        const auto wanted = tokens.subspan(chain.tokens)
                                .first(std::min(limits_.page_cells, std::ssize(tokens) - chain.tokens));
        std::optional<Place> best;
        int64_t common = 0;
        // In sorted order, the one that agrees longest is a neighbour.
        auto other = pages_.lower_bound({parent, {wanted.begin(), wanted.end()}});
        if (other != pages_.begin()) --other;
        for (int i = 0; i < 2 && other != pages_.end(); ++i, ++other) {
            const int64_t count =
                other->first.first == parent ? common_start(other->first.second, wanted) : 0;
            if (count > common) best = other->second;
            common = std::max(common, count);
        }
        if (best) chain.pages.push_back(*best);
        chain.tokens += common;
        if (common < limits_.page_cells) return chain;
    }
}

int64_t HostCache::paged_tokens(int64_t arena, std::span<const Token> tokens) const {
    return find_pages(arena, tokens).tokens;
}

// The one that goes on from the longest start of `tokens`.
std::optional<HostCache::Place> HostCache::find_snapshot(int64_t arena, std::span<const Token> tokens) const {
    std::optional<Place> best;
    int64_t longest = 0;
    for (const Place block : snapshots_) {
        const int64_t position = block->arena == arena ? common_start(block->tokens, tokens) : 0;
        if (position <= longest || !limits_.can_resume(position, std::ssize(block->tokens), block->oldest))
            continue;
        best = block;
        longest = position;
    }
    return best;
}

int64_t HostCache::resumable(int64_t arena, std::span<const Token> tokens) const {
    const std::optional<Place> block = find_snapshot(arena, tokens);
    return block ? common_start((*block)->tokens, tokens) : 0;
}

// A recurrent state is as large after a few tokens as after many, and they are quickly computed again.
bool HostCache::wants(const Snapshot& snapshot) const {
    return is_on() && !snapshot.is_passed && std::ssize(snapshot.tokens) >= limits_.page_cells / 4;
}

void HostCache::touch(Place block) {
    block->used = ++clock_;
    by_age_.splice(by_age_.end(), by_age_, block);
}

// A conversation's pages and snapshots are of no use without each other, so they age together.
void HostCache::touch_all(int64_t arena, std::span<const Token> tokens, const Chain& chain) {
    for (const Place block : snapshots_) {
        if (block->arena == arena && !block->is_passed && starts_with(tokens, block->tokens)) touch(block);
    }
    for (const Place page : std::views::reverse(chain.pages)) touch(page);
}

void HostCache::pin(int64_t arena, std::span<const Token> tokens) {
    pinned_from_ = clock_ + 1;
    if (const std::optional<Place> block = find_snapshot(arena, tokens)) touch(*block);
    touch_all(arena, tokens, find_pages(arena, tokens));
}

// Blocks that were used from that time on stay.
bool HostCache::make_room(Bytes bytes, int64_t kept_from) {
    if (bytes > limits_.host.bytes) return false;
    while (bytes_ + bytes > limits_.host.bytes) {
        if (by_age_.front().used >= std::min(kept_from, pinned_from_)) return false;
        drop(by_age_.begin());
    }
    return true;
}

void HostCache::drop(Place block) {
    transfers_.push_back({Transfer::Kind::drop, block->arena, block->id});
    if (block->parent) {
        pages_.erase({*block->parent, block->tokens});
    } else {
        std::erase(snapshots_, block);
    }
    bytes_ -= block->bytes;
    ++evictions_;
    by_age_.erase(block);
}

void HostCache::add_copies(std::span<const CellCopy> copies) {
    for (const auto [from, to, cells] : copies) {
        const int64_t first = from % limits_.arena_cells;
        transfers_.push_back({Transfer::Kind::copy,
                              from / limits_.arena_cells,
                              to % limits_.arena_cells,
                              {first, first + cells}});
    }
}

void HostCache::transfer_page(Transfer::Kind kind, const Block& block, int64_t cell) {
    const int64_t first = cell % limits_.arena_cells;
    transfers_.push_back({kind, block.arena, block.id, {first, first + limits_.page_cells}});
}

void HostCache::save_pages(int64_t first_cell, std::span<const Token> tokens) {
    const int64_t arena = first_cell / limits_.arena_cells;
    const int64_t page_cells = limits_.page_cells;
    Chain chain = find_pages(arena, tokens);
    if (chain.tokens < std::ssize(tokens) && chain.tokens % page_cells != 0) {
        // A page that was saved half full gives way to itself with more tokens, for which there may be no
        // room.
        const Place last = chain.pages.back();
        chain.pages.pop_back();
        if (std::ssize(last->tokens) == chain.tokens % page_cells && last->used < pinned_from_) drop(last);
    }
    const int64_t now = clock_ + 1;
    touch_all(arena, tokens, chain);
    for (int64_t done = std::ssize(chain.pages) * page_cells; done < std::ssize(tokens); done += page_cells) {
        const auto own = tokens.subspan(done, std::min(page_cells, std::ssize(tokens) - done));
        const Bytes bytes = with_tokens(page_cells * limits_.host.cell_bytes, own);
        if (!make_room(bytes, now)) break;
        const int64_t parent = chain.pages.empty() ? root(arena) : chain.pages.back()->id;
        const Place page = by_age_.insert(
            by_age_.end(), {++blocks_, arena, bytes, ++clock_, {own.begin(), own.end()}, parent});
        pages_[{parent, page->tokens}] = page;
        bytes_ += bytes;
        chain.pages.push_back(page);
        transfer_page(Transfer::Kind::save, *page, first_cell + done);
    }
    for (const Place page : std::views::reverse(chain.pages)) touch(page);
}

void HostCache::load_pages(int64_t first_cell, std::span<const Token> tokens, int64_t known) {
    const std::vector<Place> pages = find_pages(first_cell / limits_.arena_cells, tokens).pages;
    for (int64_t i = known / limits_.page_cells; i * limits_.page_cells < std::ssize(tokens); ++i)
        transfer_page(Transfer::Kind::load, *pages.at(i), first_cell + i * limits_.page_cells);
}

int64_t HostCache::used_ring_cells(int64_t tokens) const {
    return std::min(limits_.ring_cells, round_up(tokens, limits_.page_cells));
}

void HostCache::transfer_snapshot(Transfer::Kind kind, const Block& block, const SequenceState& state) {
    Transfer& transfer = transfers_.emplace_back(Transfer{kind, block.arena, block.id});
    if (limits_.window > 0) {
        const int64_t first = state.ring % limits_.arena_slots * limits_.ring_cells;
        transfer.ring_cells = {first, first + used_ring_cells(std::ssize(block.tokens))};
    }
    if (limits_.recurrent) {
        const int64_t slot = state.slot % limits_.arena_slots;
        transfer.slots = {slot, slot + 1};
    }
}

void HostCache::save_snapshot(const Snapshot& snapshot, int64_t oldest) {
    const int64_t length = std::ssize(snapshot.tokens);
    std::optional<Place> block = find_snapshot(snapshot.arena, snapshot.tokens);
    if (!block || !starts_with((*block)->tokens, snapshot.tokens)) {
        if (snapshots_.size() == most_saved_snapshots) {
            const Place least = std::ranges::min(snapshots_, {}, [](Place each) { return each->used; });
            if (least->used >= pinned_from_) return;
            drop(least);
        }
        const int64_t now = clock_ + 1;
        touch_all(snapshot.arena, snapshot.tokens, find_pages(snapshot.arena, snapshot.tokens));
        const Bytes bytes =
            with_tokens(used_ring_cells(length) * limits_.host.ring_cell_bytes + limits_.host.slot_bytes,
                        snapshot.tokens);
        if (!make_room(bytes, now)) return;
        block =
            by_age_.insert(by_age_.end(), {++blocks_, snapshot.arena, bytes, 0, snapshot.tokens, {}, oldest});
        snapshots_.push_back(*block);
        bytes_ += bytes;
        transfer_snapshot(Transfer::Kind::save, **block, snapshot);
    }
    (*block)->is_shared = (*block)->is_shared || snapshot.kind == Snapshot::Kind::shared;
    (*block)->is_passed = false;
    touch(*block);
}

void HostCache::refresh(const SequenceState& state, std::span<const Boundary> boundaries) {
    for (const Place block : snapshots_) {
        if (block->arena != state.arena || block->is_shared || !starts_with(state.tokens, block->tokens))
            continue;
        block->is_passed = true;
        block->used = 0;
        by_age_.splice(by_age_.begin(), by_age_, block);
    }
    for (const Boundary& boundary : boundaries) {
        if (boundary.position > std::ssize(state.tokens)) continue;
        const auto tokens = std::span(state.tokens).first(boundary.position);
        const std::optional<Place> block = find_snapshot(state.arena, tokens);
        if (!block || !starts_with((*block)->tokens, tokens)) continue;
        (*block)->is_passed = false;
        touch(*block);
    }
}

int64_t HostCache::load_snapshot(const SequenceState& state) {
    const Block& block = *find_snapshot(state.arena, state.tokens).value();
    transfer_snapshot(Transfer::Kind::load, block, state);
    return block.oldest;
}

std::vector<Transfer> HostCache::take_transfers() {
    return std::exchange(transfers_, {});
}

}  // namespace inspan
