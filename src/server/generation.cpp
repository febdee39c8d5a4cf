#include "server/generation.h"

namespace inspan {
namespace {

constexpr double watch_interval_s = 0.05;

size_t count_characters(std::string_view text) {
    return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

Generation::Generation(CompletionRequest request, RequestTable& table, const Pieces& pieces)
    : table_(table),
      pieces_(pieces),
      copies_(request.copies),
      wants_logprobs_(request.wants_logprobs()),
      stop_tokens_(request.requests[0].stop_tokens),
      unfinished_(std::ssize(request.requests)) {
    for (int64_t i = 0; i < unfinished_; ++i) {
        if (i % copies_ == 0) counts_.prompt += std::ssize(request.requests[i].prompt);
        answers_.push_back({{request.reasoning, request.stops}, {{.content = std::move(request.echoes[i])}}});
    }
    first_id_ = table_.submit(std::move(request.requests), inbox_);
}

Generation::~Generation() {
    for (int64_t i = 0; i < std::ssize(answers_); ++i) table_.withdraw(first_id_ + i, &Totals::cancelled);
}

std::optional<size_t> Generation::advance() {
    std::optional<std::variant<Output, ApiError>> news = inbox_->pop(watch_interval_s, Waiting::sleep);
    if (!news) return std::nullopt;
    // NOLINTNEXTLINE(bugprone-exception-copy-constructor-throws): bad_alloc would do as well.
    if (const auto* error = std::get_if<ApiError>(&*news)) throw *error;
    auto& output = std::get<Output>(*news);
    const size_t index = output.request - first_id_;
    const Delta& unsent = answers_[index].unsent;
    // The worker may be a few tokens past a stop string.
    if (unsent.finish != Finish::not_yet) return std::nullopt;
    take(index, std::move(output));
    if (unsent.finish == Finish::not_yet && unsent.text.content.empty() && unsent.text.reasoning.empty())
        return std::nullopt;
    return index;
}

void Generation::take(size_t index, Output output) {
    Answer& answer = answers_[index];
    Delta& unsent = answer.unsent;
    if (answer.tokens++ == 0 && index % copies_ == 0) counts_.cached += output.cached;
    ++counts_.output;
    const bool ends = std::ranges::count(stop_tokens_, output.token) > 0;
    const std::string_view piece = ends ? std::string_view() : pieces_.at(output.token);
    answer.bytes += piece.size();
    if (wants_logprobs_ && !ends)
        unsent.scored.push_back({std::move(output.logprobs), answer.bytes, answer.characters});
    answer.characters += count_characters(piece);
    const AnswerText::Part part = answer.text.add(piece, output.finish != Finish::not_yet);
    unsent.text.reasoning += part.reasoning;
    unsent.text.content += part.content;
    unsent.finish = answer.text.has_stopped() ? Finish::stop : output.finish;
    if (unsent.finish == Finish::not_yet) return;
    --unfinished_;
    table_.withdraw(output.request, &Totals::completed);
}

// A token is reported only once all of its text is, so that a stop string does not leak this way either.
Generation::Delta Generation::take_delta(size_t index) {
    Answer& answer = answers_[index];
    std::vector<Scored>& scored = answer.unsent.scored;
    const auto unreleased = std::ranges::find_if(
        scored, [&](const Scored& token) { return token.end > answer.bytes - answer.text.withheld(); });
    Delta delta{std::exchange(answer.unsent.text, {}), {scored.begin(), unreleased}, answer.unsent.finish};
    scored.erase(scored.begin(), unreleased);
    return delta;
}

}  // namespace inspan
