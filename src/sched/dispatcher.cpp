#include "sched/dispatcher.h"

#include "base/hash.h"

namespace inspan {
namespace {

constexpr int64_t block_tokens = 32;
// What sharing a replica with one more stream is worth, in tokens of prompt.
constexpr int64_t stream_load = 128;

// One for each whole block, and each of them covers all tokens before it too.
std::vector<uint64_t> prefix_hashes(std::span<const Token> tokens) {
    std::vector<uint64_t> hashes;
    uint64_t hash = 0;
    for (int64_t i = 0; i < std::ssize(tokens); ++i) {
        hash = mix_bits(hash + tokens[i]);
        if ((i + 1) % block_tokens == 0) hashes.push_back(hash);
    }
    return hashes;
}

}  // namespace

void PrefixIndex::add(std::span<const Token> tokens) {
    const std::vector<uint64_t> hashes = prefix_hashes(tokens);
    // Backwards, so that a sequence is forgotten from its end.
    for (auto hash = hashes.rbegin(); hash != hashes.rend(); ++hash) {
        if (const auto known = places_.find(*hash); known != places_.end()) by_age_.erase(known->second);
        places_[*hash] = by_age_.insert(by_age_.end(), *hash);
    }
    for (; std::ssize(by_age_) * block_tokens > cells_; by_age_.pop_front()) places_.erase(by_age_.front());
}

int64_t PrefixIndex::known_tokens(std::span<const Token> tokens) const {
    const std::vector<uint64_t> hashes = prefix_hashes(tokens);
    const auto unknown = std::ranges::find_if(hashes, [&](uint64_t hash) { return !places_.contains(hash); });
    return (unknown - hashes.begin()) * block_tokens;
}

void Dispatcher::add(RequestId id, std::vector<Token> prompt) {
    requests_.emplace(id, Entry{std::move(prompt)});
}

void Dispatcher::set_load(Entry& entry, int64_t load) {
    replicas_[entry.replica].load += load - entry.load;
    entry.load = load;
}

void Dispatcher::advance(RequestId id, Token token) {
    Entry& entry = requests_.at(id);
    entry.tokens.push_back(token);
    entry.losses = entry.losses_alone = 0;
    set_load(entry, stream_load);
    if (replicas_[entry.replica].suspect == id) replicas_[entry.replica].suspect = -1;
}

int Dispatcher::remove(RequestId id) {
    const auto removed = requests_.extract(id);
    Entry& entry = removed.mapped();
    if (entry.replica < 0) return -1;
    Target& target = replicas_[entry.replica];
    set_load(entry, 0);
    if (target.suspect == id) target.suspect = -1;
    target.prefixes.add(entry.tokens);
    return entry.replica;
}

void Dispatcher::set_ready(int replica, int64_t cells) {
    replicas_[replica] = {State::ready, PrefixIndex(cells)};
}

// Whatever ends a worker, all its requests were there. So a request is to blame only if it keeps losing
// replicas without getting a token further, and has done so twice with no other request beside it.
std::vector<RequestId> Dispatcher::set_lost(int replica) {
    std::vector<RequestId> lost;
    for (auto& [id, entry] : requests_) {
        if (entry.replica != replica) continue;
        lost.push_back(id);
        entry.replica = -1;
        entry.load = 0;
        ++entry.losses;
    }
    replicas_[replica] = {};
    if (lost.size() != 1) return {};
    Entry& only = requests_.at(lost[0]);
    if (++only.losses_alone < 2 || only.losses < 3) return {};
    return lost;
}

// A replica tries one suspect at a time, until its next token. Suspects keep off busy replicas while there
// is the prospect of another.
bool Dispatcher::may_take(const Target& target, const Entry& entry) const {
    if (target.state != State::ready || target.suspect >= 0) return false;
    if (!entry.is_suspect() || target.load == 0 || target.trying_suspects) return true;
    return std::ranges::none_of(replicas_, [](const Target& other) {
        return other.state == State::starting || other.trying_suspects;
    });
}

std::vector<Dispatcher::Assignment> Dispatcher::assign() {
    std::vector<Assignment> assignments;
    for (const bool suspects : {true, false}) {
        for (auto& [id, entry] : requests_) {
            if (entry.replica >= 0 || entry.is_suspect() != suspects) continue;
            int64_t least = INT64_MAX;
            for (int replica = 0; replica < std::ssize(replicas_); ++replica) {
                const Target& target = replicas_[replica];
                if (!may_take(target, entry)) continue;
                const int64_t cost =
                    target.load + std::ssize(entry.tokens) - target.prefixes.known_tokens(entry.tokens);
                if (cost >= least) continue;
                least = cost;
                entry.replica = replica;
            }
            if (entry.replica < 0) continue;
            Target& target = replicas_[entry.replica];
            target.trying_suspects = suspects;
            if (suspects) target.suspect = id;
            set_load(entry, least - target.load + stream_load);
            target.prefixes.add(entry.tokens);
            assignments.push_back({id, entry.replica});
        }
    }
    return assignments;
}

}  // namespace inspan
