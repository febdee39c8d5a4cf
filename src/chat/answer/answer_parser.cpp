#include "chat/answer/answer_parser.h"

#include <algorithm>

#include "chat/answer/answer_layout.h"
#include "chat/answer/answer_rules.h"
#include "chat/answer/call_reader.h"
#include "chat/answer/text_outlet.h"
#include "text/tokenizer.h"

namespace inspan {

class AnswerParser::State {
public:
    State(const AnswerLayout& layout, const AnswerRules& rules)
        : layout_(layout),
          reasoning_(AnswerEvent::Kind::reasoning, {}, true),
          content_(AnswerEvent::Kind::content, rules.stops, may_call(layout, rules)) {
        if (may_call(layout, rules)) calls_.emplace(*layout.calls, rules.tools);
        if (layout.start != AnswerLayout::Start::undecided) tags_ = layout.tags;
        if (layout.start == AnswerLayout::Start::content) {
            enter(Place::content);
        } else if (layout.start == AnswerLayout::Start::reasoning && layout.is_continued) {
            enter(Place::reasoning);
        }
    }

    std::vector<AnswerEvent> add(std::string_view piece, bool last) {
        if (!stop().empty()) return {};
        const std::string characters = characters_.add(piece, last);
        held_ += characters;
        size_ += characters.size();
        rest_ = held_;
        is_last_ = last;
        while (step() && stop().empty()) continue;
        held_.erase(0, held_.size() - rest_.size());
        return std::exchange(events_, {});
    }

    std::string_view stop() const { return content_.stop(); }

private:
    enum class Place { opening, header, reasoning, content, calls };
    using Next = TextOutlet::Next;

    // Reasoning that comes after more is content, so that they need not be held back without end.
    static constexpr size_t max_opening_spaces = 256;

    static bool may_call(const AnswerLayout& layout, const AnswerRules& rules) {
        return layout.calls != nullptr && rules.choice != ToolChoice::none;
    }

    bool has_messages() const { return tags_ != nullptr && !tags_->header_end.empty(); }
    bool calls_in(CallSyntax::Place place) const { return calls_ && layout_.calls->place == place; }
    size_t offset() const { return size_ - rest_.size(); }

    void enter(Place place) {
        place_ = place;
        markers_.clear();
        const bool is_shaped = place == Place::content && layout_.is_shaped;
        if ((calls_in(CallSyntax::Place::anywhere) && !is_shaped) ||
            (calls_in(CallSyntax::Place::header) && place == Place::header))
            markers_ = layout_.calls->markers();
        call_may_start_ = place == Place::content && calls_ && !calls_in(CallSyntax::Place::header);
        end_ = place == Place::header                                        ? tags_->header_end
               : place == Place::reasoning || (has_messages() && !is_shaped) ? tags_->end
                                                                             : "";
        if (!end_.empty()) markers_.emplace_back(end_);
    }

    // The blank lines after a marker belong to no part.
    void enter_after_marker(Place place) {
        enter(place);
        if (place != Place::header) (place == Place::reasoning ? reasoning_ : content_).skip_spaces();
    }

    // These return false when they need more text.
    bool step() {
        if (place_ == Place::opening) return read_opening();
        if (place_ == Place::calls) return read_calls();
        return call_may_start_ ? read_content_start() : read_text();
    }

    // Some models open the tag again after their template has.
    bool read_opening() {
        const bool is_opened = tags_ != nullptr;
        const size_t first = std::min(rest_.find_first_not_of(white_space), rest_.size());
        // A stop string such as a newline must not wait for the text after it.
        const auto is_stopped = [&](size_t size) {
            return !is_opened && content_.holds_stop(rest_.substr(0, size));
        };
        const bool may_wait = first <= max_opening_spaces && !is_last_ && !is_stopped(rest_.size());
        if (calls_in(CallSyntax::Place::header)) {
            const TextFit fit = calls_->opens(rest_);
            if (fit == TextFit::yes) place_ = Place::calls;
            if (fit != TextFit::no) return fit == TextFit::yes;
        }
        for (const ReasoningTags& tags : known_reasoning_tags) {
            if ((is_opened && &tags != tags_) || first > max_opening_spaces) continue;
            const TextMatch start = TextMatch{rest_.substr(first)}.text(tags.start);
            if (start.fit == TextFit::so_far && may_wait) return false;
            if (start.fit != TextFit::yes || is_stopped(first + tags.start.size() - 1)) continue;
            tags_ = &tags;
            if (!has_messages()) rest_ = start.rest;
            break;
        }
        if (tags_ == nullptr) {
            enter(Place::content);
        } else {
            enter_after_marker(has_messages() ? Place::header : Place::reasoning);
        }
        return true;
    }

    // Here a call may begin even if it could not inside the content.
    bool read_content_start() {
        take(std::min(rest_.find_first_not_of(white_space), rest_.size()), Next::unknown);
        if (!stop().empty() || (rest_.empty() && !is_last_)) return false;
        const TextFit fit = calls_->opens(rest_);
        if (fit == TextFit::so_far && !is_last_) return false;
        call_may_start_ = false;
        const bool is_cut_off =
            fit == TextFit::so_far && !find_marker(rest_, layout_.calls->markers(), true).marker.empty();
        return fit == TextFit::yes || is_cut_off ? begin_calls() : true;
    }

    bool read_text() {
        const FoundMarker found = find_marker(rest_, markers_, is_last_);
        const bool is_end = is_last_ && found.marker.empty();
        take(found.at, !is_end ? Next::unknown : place_ == Place::content ? Next::nothing : Next::marker);
        if (found.marker.empty() || !stop().empty()) return false;
        if (found.marker == end_) return end_part();
        const TextFit fit = calls_->opens(rest_);
        if (fit == TextFit::no) take(found.marker.size(), Next::unknown);
        return fit == TextFit::no || ((fit == TextFit::yes || is_last_) && begin_calls());
    }

    // A message that is addressed to a tool that cannot be called is not for the user either.
    bool end_part() {
        take(0, place_ == Place::content ? Next::nothing : Next::marker);
        rest_.remove_prefix(end_.size());
        if (place_ == Place::header) {
            const bool is_private =
                header_.find("analysis") != header_.npos || header_.find(" to=") != header_.npos;
            header_.clear();
            enter_after_marker(is_private ? Place::reasoning : Place::content);
        } else {
            enter_after_marker(has_messages() ? Place::header : Place::content);
        }
        return true;
    }

    bool begin_calls() {
        take(0, Next::marker);
        header_.clear();
        place_ = Place::calls;
        return true;
    }

    // The grammar rules out a malformed call. If one comes all the same, the rest is content.
    bool read_calls() {
        const CallReader::Progress progress = calls_->read(rest_, events_);
        if (progress == CallReader::Progress::needs_more) return false;
        if (progress == CallReader::Progress::malformed) calls_.reset();
        enter_after_marker(Place::content);
        return true;
    }

    void take(size_t size, Next next) {
        const std::string_view text = rest_.substr(0, size);
        rest_.remove_prefix(size);
        if (place_ == Place::header) {
            header_ += text;
        } else {
            (place_ == Place::reasoning ? reasoning_ : content_).add(text, offset(), next, events_);
        }
    }

    AnswerLayout layout_;
    TextOutlet reasoning_;
    TextOutlet content_;
    std::optional<CallReader> calls_;

    Place place_ = Place::opening;
    const ReasoningTags* tags_ = nullptr;  // that have been opened
    std::string_view end_;                 // the marker that ends this place, if any
    std::vector<std::string> markers_;     // that one, and those of calls
    bool call_may_start_ = false;
    std::string header_;

    TextStream characters_;
    size_t size_ = 0;  // of all that has come from `characters_`
    std::string held_;
    std::string_view rest_;  // the end of `held_` that is still to be read
    bool is_last_ = false;
    std::vector<AnswerEvent> events_;
};

AnswerParser::AnswerParser(std::vector<std::string> stops) : AnswerParser({}, {.stops = std::move(stops)}) {}

AnswerParser::AnswerParser(const AnswerLayout& layout, const AnswerRules& rules)
    : state_(std::make_unique<State>(layout, rules)) {}

AnswerParser::AnswerParser(AnswerParser&&) noexcept = default;
AnswerParser& AnswerParser::operator=(AnswerParser&&) noexcept = default;
AnswerParser::~AnswerParser() = default;

std::vector<AnswerEvent> AnswerParser::add(std::string_view piece, bool last) {
    return state_->add(piece, last);
}

std::string_view AnswerParser::stop() const {
    return state_->stop();
}

}  // namespace inspan
