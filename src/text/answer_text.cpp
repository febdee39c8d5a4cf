#include "text/answer_text.h"

namespace inspan {
namespace {

constexpr std::string_view spaces = " \t\r\n";

// Where the longest end of `text` begins that could grow into `mark`; the size of `text` if none could.
size_t partial_match(std::string_view text, std::string_view mark) {
    size_t at = text.size() - std::min(text.size(), mark.size() - 1);
    while (!mark.starts_with(text.substr(at))) ++at;
    return at;
}

std::string_view without_final_spaces(std::string_view text) {
    return text.substr(0, text.find_last_not_of(spaces) + 1);
}

}  // namespace

bool opens_reasoning(std::string_view prompt) {
    return without_final_spaces(prompt).ends_with(reasoning_start);
}

std::string_view direct_answer_opening(std::string_view prompt) {
    return prompt.ends_with("<|start|>assistant") ? "<|channel|>final<|message|>" : "";
}

AnswerText::AnswerText(Reasoning reasoning, std::vector<std::string> stops)
    : stops_(std::move(stops)),
      state_(reasoning == Reasoning::ignored ? State::content : State::opening),
      opened_(reasoning == Reasoning::opened) {
    std::erase(stops_, "");
}

AnswerText::Part AnswerText::add(std::string_view piece, bool last) {
    Part part;
    if (stopped_) return part;
    held_ += characters_.add(piece, last);
    if (state_ == State::opening) read_opening(last);
    for (size_t before = std::string::npos; held_.size() != before && !stopped_;) {
        before = held_.size();
        if (state_ == State::header) read_header(last);
        if (state_ == State::reasoning) part.reasoning += take_reasoning(last);
        if (state_ == State::content) part.content += take_content(last);
    }
    return part;
}

std::string AnswerText::take(size_t bytes) {
    std::string taken = held_.substr(0, bytes);
    held_.erase(0, bytes);
    return taken;
}

// The blank lines around the tags belong to neither part.
void AnswerText::skip_spaces() {
    if (skips_spaces_) held_.erase(0, held_.find_first_not_of(spaces));
    skips_spaces_ = skips_spaces_ && held_.empty();
}

// Some models open the tag again after their template has.
void AnswerText::read_opening(bool last) {
    const size_t first = std::min(held_.find_first_not_of(spaces), held_.size());
    const std::string_view text = std::string_view(held_).substr(first);
    const auto candidates = std::span(reasoning_tags).first(opened_ ? 1 : reasoning_tags.size());
    const auto tags =
        std::ranges::find_if(candidates, [&](const auto& each) { return text.starts_with(each.start); });
    const bool opens = tags != candidates.end();
    const auto has_stop = [&](size_t bytes) {
        const auto is_found = [&](const std::string& stop) {
            return held_.substr(0, bytes).find(stop) != std::string::npos;
        };
        return !opened_ && std::ranges::any_of(stops_, is_found);
    };
    const auto may_open = [&](const auto& each) { return each.start.starts_with(text); };
    // A stop string such as a newline must not wait for the text after it.
    if (!opens && !last && std::ranges::any_of(candidates, may_open) && !has_stop(held_.size())) return;
    skips_spaces_ = opened_ || (opens && !has_stop(first + tags->start.size() - 1));
    if (opens && skips_spaces_) {
        tags_ = *tags;
        take(first + tags_.start.size());
    }
    state_ = !skips_spaces_ ? State::content : tags_.header_end.empty() ? State::reasoning : State::header;
}

// A message that is addressed to a tool is not for the user either.
void AnswerText::read_header(bool last) {
    const size_t end = held_.find(tags_.header_end);
    if (end == std::string::npos) {
        if (last) held_.clear();
        return;
    }
    const std::string header = take(end + tags_.header_end.size());
    const bool is_private =
        header.find("analysis") != std::string::npos || header.find(" to=") != std::string::npos;
    state_ = is_private ? State::reasoning : State::content;
    skips_spaces_ = true;
}

std::string AnswerText::take_reasoning(bool last) {
    skip_spaces();
    const size_t tag = held_.find(tags_.end);
    const size_t end = tag != std::string::npos ? tag : last ? held_.size() : partial_match(held_, tags_.end);
    std::string text(without_final_spaces(std::string_view(held_).substr(0, end)));
    take(tag != std::string::npos ? tag + tags_.end.size() : last ? end : text.size());
    if (tag == std::string::npos) return text;
    state_ = tags_.header_end.empty() ? State::content : State::header;
    skips_spaces_ = true;
    return text;
}

// The stop string that is complete first wins, as it would if the bytes came one by one.
std::string AnswerText::take_content(bool last) {
    skip_spaces();
    const bool has_messages = !tags_.header_end.empty();
    const size_t tag = has_messages ? held_.find(tags_.end) : std::string::npos;
    const bool is_whole = last || tag != std::string::npos;
    const std::string_view text =
        std::string_view(held_).substr(0, has_messages && !is_whole ? partial_match(held_, tags_.end) : tag);
    std::pair<size_t, size_t> found{std::string::npos, 0};  // its end and its start
    size_t safe = text.size();
    for (const std::string& stop : stops_) {
        if (const size_t at = text.find(stop); at != std::string::npos)
            found = std::min(found, {at + stop.size(), at});
        if (!is_whole) safe = std::min(safe, partial_match(text, stop));
    }
    stopped_ = found.first != std::string::npos;
    if (tag != std::string::npos) state_ = State::header;
    return take(stopped_ ? found.second : safe);
}

}  // namespace inspan
