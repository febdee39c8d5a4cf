#include "chat/answer/text_outlet.h"

#include <algorithm>
#include <utility>

#include "chat/answer/fixed_text.h"

namespace inspan {

TextOutlet::TextOutlet(AnswerEvent::Kind kind, std::vector<std::string> stops, bool trims)
    : kind_(kind), stops_(std::move(stops)), trims_(trims) {
    std::erase(stops_, "");
}

bool TextOutlet::holds_stop(std::string_view text) const {
    return std::ranges::any_of(stops_, [&](const std::string& stop) { return text.find(stop) != text.npos; });
}

// The stop string that is complete first wins, as it would if the bytes came one by one.
size_t TextOutlet::safe_size(Next next) {
    std::pair<size_t, size_t> first{std::string::npos, 0};  // its end and its start
    for (const std::string& stop : stops_) {
        const size_t at = held_.find(stop);
        if (at != std::string::npos) first = std::min(first, {at + stop.size(), at});
    }
    if (first.first == std::string::npos) return find_marker(held_, stops_, next != Next::unknown).at;
    stop_ = held_.substr(first.second, first.first - first.second);
    return first.second;
}

void TextOutlet::add(std::string_view text, size_t end, Next next, std::vector<AnswerEvent>& events) {
    if (skips_spaces_) text.remove_prefix(std::min(text.find_first_not_of(white_space), text.size()));
    skips_spaces_ = skips_spaces_ && text.empty();
    held_ += text;
    const size_t offset = end - held_.size() - spaces_.size();
    const std::string_view safe = std::string_view(held_).substr(0, safe_size(next));
    const bool keeps_spaces = !trims_ || !stop_.empty() || next == Next::nothing;
    const size_t size = keeps_spaces ? safe.size() : safe.find_last_not_of(white_space) + 1;
    if (size > 0 || (keeps_spaces && !spaces_.empty()))
        events.push_back({kind_, std::exchange(spaces_, "").append(safe, 0, size), offset});
    spaces_ += safe.substr(size);
    if (next == Next::marker) spaces_.clear();
    held_.erase(0, safe.size());
}

}  // namespace inspan
