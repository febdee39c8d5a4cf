#include "chat/answer/call_reader.h"

#include <algorithm>

#include "base/strings.h"

namespace inspan {
namespace {

// A longer value is no number or word, so it need not be held back.
constexpr size_t max_scalar_size = 64;

bool may_be_other(std::string_view text, JsonTypes types) {
    if (text.starts_with('[')) return (types & json_types::array) != 0;
    if (text.starts_with('{')) return (types & json_types::object) != 0;
    return types != 0 && text.size() <= max_scalar_size;
}

// For a text that may be another value: that value, or nothing.
std::string as_other(const std::string& text, JsonTypes types) {
    for (const ValueWord& word : value_words)
        if (text == word.python && (types & word.type) != 0) return std::string(word.json);
    if (text.empty() || trim(text) != text) return "";
    if (text.front() == '[' || text.front() == '{') return OrderedJson::accept(text) ? text : "";
    const OrderedJson value = OrderedJson::parse(text, nullptr, false);
    return !value.is_discarded() && (json_type_of(value) & types) != 0 ? text : "";
}

// Bytes that are not UTF-8 are replaced on their way to the client, so here they do not count.
bool is_valid_json(std::string text) {
    std::ranges::replace_if(text, [](unsigned char byte) { return byte >= 0x80; }, '?');
    return OrderedJson::accept(text);
}

}  // namespace

CallReader::CallReader(const CallSyntax& syntax, std::span<const Tool> tools) : syntax_(syntax) {
    const std::optional<ParameterTags>& tags = syntax.parameters;
    for (const Tool& tool : tools)
        tools_.push_back({tool.name, tags ? parameter_types(tool.parameters) : ParameterTypes()});
    if (!tags) return;
    for (const std::string& close : {tags->padding + tags->close, tags->close})
        for (const char* gap : ParameterTags::gaps)
            for (const std::string& next : {tags->open, tags->end})
                string_ends_.push_back(std::string(close).append(gap).append(next));
}

CallReader::Head CallReader::opening(std::string_view text) const {
    Head best{{text, TextFit::no}};
    for (const CallSyntax::Opening& each : syntax_.openings) {
        const Head head = named(TextMatch{text}.text(each.marker).pattern(each.rest));
        if (head.match.fit > best.match.fit) best = head;
    }
    return best;
}

// A name may begin another, so it counts only with the start of its arguments.
CallReader::Head CallReader::named(TextMatch before) const {
    if (before.fit != TextFit::yes) return {before};
    Head best{{before.rest, TextFit::no}};
    for (const KnownTool& tool : tools_) {
        const TextMatch head = before.text(tool.name).any(syntax_.after_name);
        const TextFit fit = head.pattern(syntax_.parameters ? "~<" : "{").fit;
        if (fit > best.match.fit) best = {{head.rest, fit}, &tool};
    }
    return best;
}

CallReader::Progress CallReader::read(std::string_view& text, std::vector<AnswerEvent>& events) {
    events_ = &events;
    TextMatch match{text};
    while (match.fit == TextFit::yes && place_ != Place::done) {
        const size_t known = arguments_.size();
        match = step(match.rest);
        if (arguments_.size() <= known) continue;
        if (events.empty() || events.back().kind != AnswerEvent::Kind::arguments)
            events.push_back({AnswerEvent::Kind::arguments});
        events.back().text.append(arguments_, known);
    }
    text = match.rest;
    if (place_ != Place::done) return match.fit == TextFit::no ? Progress::malformed : Progress::needs_more;
    place_ = Place::opening;
    return Progress::done;
}

TextMatch CallReader::step(std::string_view text) {
    switch (place_) {
        case Place::opening: return begin_call(opening(text), text);
        case Place::object:
        case Place::other: return read_json(text);
        case Place::parameter: return read_key(text);
        case Place::string: return read_string(text);
        case Place::close:
            return pass(text, TextMatch{text}.pattern("~").text(syntax_.parameters->close), Place::parameter);
        case Place::tail: return read_tail(text);
        default: return read_after_call(text);
    }
}

// Fixed text is taken whole or not at all.
TextMatch CallReader::pass(std::string_view text, TextMatch match, Place next) {
    if (match.fit != TextFit::yes) return {text, match.fit};
    place_ = next;
    return match;
}

TextMatch CallReader::begin_call(const Head& head, std::string_view text) {
    if (head.match.fit == TextFit::yes) {
        tool_ = head.tool;
        events_->push_back({AnswerEvent::Kind::call, tool_->name});
        arguments_ = syntax_.parameters ? "{" : "";
        json_ = JsonReader(syntax_.style);
    }
    return pass(text, head.match, syntax_.parameters ? Place::parameter : Place::object);
}

TextMatch CallReader::read_json(std::string_view text) {
    if (is_padded_) {
        const TextMatch value = TextMatch{text}.pattern("~");
        if (value.fit != TextFit::yes) return {text, value.fit};
        text = value.rest;
        is_padded_ = false;
    }
    if (!json_.read(text, arguments_)) return {text, TextFit::so_far};
    place_ = place_ == Place::object ? Place::tail : Place::close;
    return {text};
}

TextMatch CallReader::read_key(std::string_view text) {
    const ParameterTags& tags = *syntax_.parameters;
    const TextMatch start = TextMatch{text}.pattern("~");
    if (const TextMatch end = start.text(tags.end); end.fit != TextFit::no) {
        if (end.fit == TextFit::yes) arguments_ += '}';
        return pass(text, end, Place::tail);
    }
    const TextMatch open = start.text(tags.open);
    if (open.fit != TextFit::yes) return {text, open.fit};
    const size_t size = open.rest.substr(0, max_parameter_name_size + 1).find(tags.before_string[0]);
    if (size == std::string_view::npos)
        return {text, open.rest.size() > max_parameter_name_size ? TextFit::no : TextFit::so_far};
    const TextMatch string = TextMatch{open.rest.substr(size)}.pattern(tags.before_string);
    const TextMatch other = TextMatch{open.rest.substr(size)}.pattern(tags.before_other);
    const TextMatch& best = string.fit > other.fit ? string : other;
    if (best.fit != TextFit::yes) return {text, best.fit};
    begin_value(open.rest.substr(0, size), string.fit == TextFit::yes, other.fit == TextFit::yes);
    return best;
}

void CallReader::begin_value(std::string_view key, bool fits_string, bool fits_other) {
    if (arguments_.size() > 1) arguments_ += ", ";
    arguments_ += '"' + json_escaped(key) + "\": ";
    const auto known = tool_->types.find(key);
    JsonTypes types = known == tool_->types.end() ? any_parameter_type : known->second;
    if (fits_string != fits_other) types = fits_string ? json_types::string : json_types::object;
    place_ = (types & json_types::string) != 0 ? Place::string : Place::other;
    other_types_ = types & ~json_types::string;
    if (types == json_types::string) arguments_ += '"';
    is_padded_ = true;
    json_ = JsonReader();
}

TextMatch CallReader::read_string(std::string_view text) {
    const ParameterTags& tags = *syntax_.parameters;
    if (is_padded_) {
        const TextMatch value = TextMatch{text}.text(tags.padding);
        if (value.fit == TextFit::so_far) return value;
        text = value.rest;
        is_padded_ = false;
    }
    const FoundMarker end = find_marker(text, string_ends_, false);
    add_to_string(text.substr(0, end.at), !end.marker.empty());
    text.remove_prefix(end.at);
    if (end.marker.empty()) return {text, TextFit::so_far};
    place_ = Place::close;
    return {text};
}

// Where the schema allows a string and another type, a value that reads as that type has it.
void CallReader::add_to_string(std::string_view text, bool is_whole) {
    undecided_ += text;
    if (other_types_ != 0) {
        const bool is_open = may_be_other(undecided_, other_types_);
        if (is_open && !is_whole) return;
        if (const std::string other = is_open ? as_other(undecided_, other_types_) : ""; !other.empty()) {
            arguments_ += other;
            return undecided_.clear();
        }
        arguments_ += '"';
        other_types_ = 0;
    }
    arguments_ += json_escaped(undecided_);
    undecided_.clear();
    if (is_whole) arguments_ += '"';
}

TextMatch CallReader::read_tail(std::string_view text) {
    TextMatch tail = TextMatch{text}.any(syntax_.tail);
    if (tail.fit == TextFit::yes && !is_valid_json(arguments_)) tail.fit = TextFit::no;
    if (tail.fit == TextFit::yes) {
        events_->push_back({AnswerEvent::Kind::call_end});
        arguments_.clear();
    }
    return pass(text, tail, Place::after_call);
}

TextMatch CallReader::read_after_call(std::string_view text) {
    if (!syntax_.between.empty()) {
        const Head next = named(TextMatch{text}.pattern(syntax_.between));
        if (next.match.fit != TextFit::no) return begin_call(next, text);
    }
    return pass(text, TextMatch{text}.pattern(syntax_.close), Place::done);
}

}  // namespace inspan
