#include "backend/cuda/shortlists.h"

namespace inspan::cuda {

Shortlists::Shortlists(const Gpu& gpu, Range vocabulary, const Memory& candidates, const Memory& adjustments)
    : gpu_(gpu),
      vocabulary_(vocabulary),
      candidates_(candidates),
      adjustments_(adjustments),
      host_candidates_(Memory::Kind::pinned, candidates.size(), "sampling"),
      host_adjustments_(Memory::Kind::pinned, adjustments.size(), "sampling") {}

// A grammar's mask is applied on the host.
Shortlist Shortlists::describe(const Draw& draw) {
    const int64_t size = std::min(draw.shortlist_size(), vocabulary_.size());
    if (size == 0 || size > most_candidates || draw.is_masked()) return {};
    const std::vector<Draw::Adjustment> adjustments = draw.joined_adjustments(vocabulary_);
    if ((used_adjustments_ + std::ssize(adjustments)) * Bytes{sizeof(Adjustment)} > adjustments_.size())
        return {};
    const Shortlist list{draw.rule.noise,        draw.is_unfiltered() ? draw.rule.temperature : 0,
                         static_cast<int>(size), used_candidates_,
                         used_adjustments_,      static_cast<int>(adjustments.size())};
    used_candidates_ += list.size;
    for (const auto& [token, penalty, offset] : adjustments)
        host_adjustments_.at<Adjustment>()[used_adjustments_++] = {token, penalty, offset};
    return list;
}

void Shortlists::begin(std::span<const Draw> draws, int64_t rows, std::span<Shortlist> described) {
    used_candidates_ = used_adjustments_ = 0;
    lists_.assign(rows, {});
    for (size_t row = 0; row < draws.size(); ++row) described[row] = lists_[row] = describe(draws[row]);
    gpu_.stream().copy(adjustments_.at(), host_adjustments_.at(),
                       used_adjustments_ * Bytes{sizeof(Adjustment)});
}

void Shortlists::find(float* logits, const Shortlist* described, const int* count, int64_t rows) const {
    gpu_.find_candidates({logits, described, adjustments_.at<Adjustment>(), candidates_.at<FoundToken>(),
                          count, static_cast<int>(vocabulary_.size()), static_cast<int>(vocabulary_.begin)},
                         rows);
    gpu_.stream().copy(host_candidates_.at(), candidates_.at(),
                       rows * usual_size * Bytes{sizeof(FoundToken)});
}

void Shortlists::download(const float* logits, float* on_host, int64_t found_rows) const {
    const Bytes copied = found_rows * usual_size * Bytes{sizeof(FoundToken)};
    if (const Bytes rest = used_candidates_ * Bytes{sizeof(FoundToken)} - copied; rest > 0)
        gpu_.stream().copy(host_candidates_.at(copied), candidates_.at(copied), rest);
    for (int64_t row = 0; row < std::ssize(lists_); ++row) {
        const int64_t start = row * vocabulary_.size();
        if (lists_[row].size == 0)
            gpu_.stream().copy(on_host + start, logits + start, 4 * vocabulary_.size());
    }
}

std::vector<TokenLogit> Shortlists::of(int64_t row) const {
    std::vector<TokenLogit> found(lists_[row].size);
    const FoundToken* candidates = host_candidates_.at<FoundToken>() + lists_[row].first_candidate;
    for (size_t i = 0; i < found.size(); ++i) found[i] = {candidates[i].token, candidates[i].logit};
    return found;
}

}  // namespace inspan::cuda
