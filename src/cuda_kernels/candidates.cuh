// The tokens that a draw could choose, so that only those go to the host. A block takes one row of logits.
//
// The n-th best of the threads' own bests is a bound that at least n tokens reach, and rarely many more. A
// second pass collects those.
#pragma once

#include "base/mix.h"
#include "cuda_kernels/rows.cuh"

namespace inspan::cuda {

// Keys are all different and above 0. They rise with the score, and of equal scores the lower token's is
// higher. A logit that is not finite has a key above all others.
class LogitKeys {
public:
    DEVICE LogitKeys(const FindCandidates& p, const Shortlist& list)
        : logits(p.logits + int64_t{blockIdx.x} * p.width), p_(p), list_(list) {}

    static DEVICE int column_of(uint64_t key) { return static_cast<int>(~static_cast<uint32_t>(key)); }

    // Calls use(key) for the thread's share of the row.
    template <class Use>
    DEVICE void for_each(const Use& use) const {
        constexpr int in_flight = 8;
        for (int first = own_thread(); first < p_.width; first += in_flight * candidate_threads) {
            float loaded[in_flight];
            UNROLL
            for (int i = 0; i < in_flight; ++i)
                loaded[i] = logits[smaller(first + i * candidate_threads, p_.width - 1)];
            UNROLL
            for (int i = 0; i < in_flight; ++i) {
                if (const int column = first + i * candidate_threads; column < p_.width)
                    use(key(column, loaded[i]));
            }
        }
    }

    float* const logits;

private:
    DEVICE uint64_t key(int column, float logit) const {
        const uint32_t bits =
            to_bits(logit + (list_.temperature > 0 ? list_.temperature * noise(column) : 0.0F));
        const uint32_t order = magnitude_bits(logit) >= 0x7F800000 ? 0xFFFFFFFF
                               : bits >> 31 != 0                   ? ~bits
                                                                   : bits | 0x80000000;
        return uint64_t{order} << 32 | ~static_cast<uint32_t>(column);
    }

    // The sampler's own, in single precision.
    DEVICE float noise(int column) const {
        const uint64_t bits = mix_bits(list_.noise + p_.first_token + column) | 1;
        return -logf(-log1pf(-smaller(static_cast<float>(bits) * 0x1p-64F, 1 - 0x1p-24F)));
    }

    const FindCandidates& p_;
    const Shortlist& list_;
};

// Calls use(key, how many are higher) for the thread's share of the keys, if those are fewer than `most`.
template <class Use>
DEVICE void rank_keys(const uint64_t* keys, int count, int most, const Use& use) {
    for (int own = own_thread(); own < count; own += candidate_threads) {
        const uint64_t key = keys[own];
        int rank = 0;
        for (int i = 0; i < count && rank < most; ++i) rank += keys[i] > key ? 1 : 0;
        if (rank < most) use(key, rank);
    }
}

KERNEL(find_candidates, FindCandidates, candidate_threads, 1) {
    if (static_cast<int>(blockIdx.x) >= *p.rows) return;
    const Shortlist list = p.shortlists[blockIdx.x];
    if (list.size == 0) return;
    const LogitKeys keys(p, list);
    for (int i = own_thread(); i < list.adjustments; i += candidate_threads) {
        const Adjustment adjustment = p.adjustments[list.first_adjustment + i];
        float& logit = keys.logits[adjustment.token - p.first_token];
        logit = (logit > 0 ? logit / adjustment.penalty : logit * adjustment.penalty) + adjustment.offset;
    }
    uint64_t* pool = shared_memory<uint64_t>();
    uint64_t& bound = pool[candidate_pool];
    int* found = reinterpret_cast<int*>(pool + candidate_pool + 1);
    __syncthreads();
    uint64_t best = 0;
    keys.for_each([&](uint64_t key) { best = larger(best, key); });
    pool[own_thread()] = best;
    __syncthreads();
    int count = smaller(p.width, int{candidate_threads});
    // The best of all is among the threads' bests. If the pool overflows, the part that it took gives a
    // higher bound.
    for (bool complete = list.size == 1; !complete;) {
        rank_keys(pool, count, list.size, [&](uint64_t key, int rank) {
            if (rank < list.size - 1) return;
            bound = key;
            *found = 0;
        });
        __syncthreads();
        const uint64_t least = bound;
        if (best >= least) {
            keys.for_each([&](uint64_t key) {
                if (key < least) return;
                if (const int place = atomic_add(found, 1); place < candidate_pool) pool[place] = key;
            });
        }
        __syncthreads();
        complete = *found <= candidate_pool;
        count = smaller(*found, int{candidate_pool});
        __syncthreads();
    }
    rank_keys(pool, count, list.size, [&](uint64_t key, int rank) {
        const int column = LogitKeys::column_of(key);
        p.candidates[list.first_candidate + rank] = {p.first_token + column, keys.logits[column]};
    });
}

}  // namespace inspan::cuda
