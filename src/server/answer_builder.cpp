#include "server/answer_builder.h"

#include <random>

namespace inspan {

std::string random_id(size_t length) {
    constexpr std::string_view letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
    std::random_device random;
    std::string id(length, ' ');
    for (char& letter : id) letter = letters[random() % letters.size()];
    return id;
}

size_t count_characters(std::string_view text) {
    return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

// lm-evaluation-harness scores a prompt with one more token, and drops the last score, whatever that is.
AnswerBuilder::AnswerBuilder(const Request& request, AnswerParser parser, const Pieces& pieces)
    : parser_(std::move(parser)),
      pieces_(pieces),
      stop_tokens_(request.stop_tokens),
      scores_end_(request.prompt_logprobs >= 0) {}

Delta AnswerBuilder::add(Output output) {
    const bool is_token = output.token != no_token;
    const bool has_text = is_token && std::ranges::count(stop_tokens_, output.token) == 0;
    const std::string_view piece = has_text ? pieces_.at(output.token) : std::string_view();
    if (is_token) ++tokens_;
    if (!output.prompt_logprobs.tokens.empty())
        answer_.prompt_logprobs = std::move(output.prompt_logprobs.tokens);
    if (!output.logprobs.empty() && (has_text || scores_end_))
        unreleased_.push_back(
            {{std::move(output.logprobs), characters_}, {bytes_, bytes_ + std::ssize(piece)}});
    bytes_ += std::ssize(piece);
    characters_ += count_characters(piece);

    Delta delta;
    for (AnswerEvent& event : parser_.add(piece, output.finish != Finish::not_yet))
        take(std::move(event), delta);
    release_scores(delta);
    answer_.stop_string = parser_.stop();
    if (output.finish == Finish::not_yet && answer_.stop_string.empty()) return delta;
    if (answer_.stop_string.empty()) close_content(delta);
    end_part(delta);
    answer_.ending = ending(output.finish);
    return delta;
}

void AnswerBuilder::take(AnswerEvent event, Delta& delta) {
    using enum AnswerEvent::Kind;
    const int64_t new_tokens = tokens_ - std::exchange(shown_tokens_, tokens_);
    const auto offset = static_cast<int64_t>(event.offset);
    if (event.kind != content || offset != content_.end) close_content(delta);
    if (event.kind == call)
        return begin_part({AnswerPart::Kind::call, "", event.text, random_id(9), false}, delta);
    if (event.kind == arguments) return extend_part(std::move(event.text), delta);
    if (event.kind == call_end) {
        answer_.parts.back().is_whole = true;
        return end_part(delta);
    }
    if (event.text.empty()) return;
    if (event.kind == reasoning) {
        reasoning_tokens_ += new_tokens;
    } else {
        content_ = {offset == content_.end ? content_.begin : offset, offset + std::ssize(event.text)};
        release_scores(delta);
    }
    const auto kind = event.kind == reasoning ? AnswerPart::Kind::reasoning : AnswerPart::Kind::content;
    if (!is_part_open_ || answer_.parts.back().kind != kind) begin_part({kind}, delta);
    extend_part(std::move(event.text), delta);
}

void AnswerBuilder::begin_part(AnswerPart part, Delta& delta) {
    end_part(delta);
    delta.events.push_back({PartEvent::Kind::begin, answer_.parts.size()});
    answer_.parts.push_back(std::move(part));
    is_part_open_ = true;
}

void AnswerBuilder::end_part(Delta& delta) {
    if (std::exchange(is_part_open_, false))
        delta.events.push_back({PartEvent::Kind::end, answer_.parts.size() - 1});
}

void AnswerBuilder::extend_part(std::string text, Delta& delta) {
    if (text.empty()) return;
    answer_.parts.back().text += text;
    delta.events.push_back({PartEvent::Kind::text, answer_.parts.size() - 1, std::move(text)});
}

// A token is reported once its last byte is out as content, so that no stop string leaks this way either.
void AnswerBuilder::release_scores(Delta& delta) {
    while (!unreleased_.empty() && unreleased_.front().bytes.end <= content_.end) {
        const Range bytes = unreleased_.front().bytes;
        bytes.end <= content_.begin&& bytes.begin < content_.begin ? unreleased_.pop_front()
                                                                   : report_oldest(delta);
    }
}

// The content's last token may go on with the spaces before a marker, as ".\n\n" does.
void AnswerBuilder::close_content(Delta& delta) {
    if (!unreleased_.empty() && unreleased_.front().bytes.begin < content_.end) report_oldest(delta);
}

void AnswerBuilder::report_oldest(Delta& delta) {
    answer_.scored.push_back(unreleased_.front().token);
    delta.scored.push_back(std::move(unreleased_.front().token));
    unreleased_.pop_front();
}

Ending AnswerBuilder::ending(Finish finish) const {
    const bool has_stopped = !answer_.stop_string.empty();
    if ((finish == Finish::length && !has_stopped) ||
        !std::ranges::all_of(answer_.parts, &AnswerPart::is_whole))
        return Ending::length;
    if (std::ranges::count(answer_.parts, AnswerPart::Kind::call, &AnswerPart::kind) > 0)
        return Ending::tool_calls;
    return has_stopped ? Ending::stop_string : Ending::end_of_turn;
}

}  // namespace inspan
