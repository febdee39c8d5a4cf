#include "chat/answer/json_reader.h"

#include "base/error.h"
#include "base/strings.h"
#include "chat/answer/fixed_text.h"
#include "chat/answer/value_types.h"

namespace inspan {

// Bytes that are not UTF-8 pass, as they do in content.
std::string json_escaped(std::string_view text) {
    std::string escaped;
    for (const char byte : text) {
        if (const size_t at = std::string_view("\"\\\n\r\t").find(byte); at != std::string_view::npos) {
            escaped += {'\\', "\"\\nrt"[at]};
        } else if (static_cast<unsigned char>(byte) < ' ') {
            escaped += fmt::format("\\u{:04x}", static_cast<int>(byte));
        } else {
            escaped += byte;
        }
    }
    return escaped;
}

bool JsonReader::read(std::string_view& text, std::string& json) {
    for (bool goes_on = true; goes_on && !text.empty() && place_ != Place::done;) {
        goes_on = place_ == Place::outside    ? read_outside(text, json)
                  : place_ == Place::bare_key ? read_bare_key(text, json)
                                              : read_string(text, json);
    }
    return place_ == Place::done;
}

bool JsonReader::read_outside(std::string_view& text, std::string& json) {
    const char byte = text[0];
    const bool is_space = white_space.find(byte) != std::string_view::npos;
    if (const TextMatch quote = TextMatch{text}.text(style_.quote); quote.fit != TextFit::no) {
        if (quote.fit == TextFit::so_far) return false;
        text = quote.rest;
        json += '"';
        place_ = Place::string;
        expects_key_ = false;
        return true;
    }
    if (brackets_.empty() && (is_space || byte == '<')) place_ = Place::done;
    if (expects_key_ && style_.bare_keys && !is_space && byte != '}') place_ = Place::bare_key;
    if (place_ != Place::outside) return true;
    for (const ValueWord& word : value_words) {
        const TextMatch match = TextMatch{text}.text(word.python);
        if (match.fit == TextFit::no) continue;
        if (match.fit == TextFit::yes) json += word.json;
        text = match.rest;
        return match.fit == TextFit::yes;
    }
    text.remove_prefix(1);
    json += byte;
    if (byte == '{' || byte == '[') brackets_ += byte;
    if (!is_space) expects_key_ = (byte == '{' || byte == ',') && brackets_.ends_with('{');
    if (byte != '}' && byte != ']') return true;
    if (!brackets_.empty()) brackets_.pop_back();
    if (brackets_.empty()) place_ = Place::done;
    return true;
}

bool JsonReader::read_string(std::string_view& text, std::string& json) {
    bool ends = false;
    if (style_.quote == "\"") {
        ends = place_ == Place::string && text[0] == '"';
        place_ = place_ == Place::string && text[0] == '\\' ? Place::escape : Place::string;
        json += text[0];
        text.remove_prefix(1);
    } else {
        const FoundMarker quote = find_marker(text, {&style_.quote, 1}, false);
        json += json_escaped(text.substr(0, quote.at));
        text.remove_prefix(quote.at + quote.marker.size());
        if (quote.marker.empty()) return false;
        json += '"';
        ends = true;
    }
    if (ends) place_ = brackets_.empty() ? Place::done : Place::outside;
    return true;
}

bool JsonReader::read_bare_key(std::string_view& text, std::string& json) {
    const size_t colon = std::min(text.find(':'), text.size());
    key_ += text.substr(0, colon);
    text.remove_prefix(colon);
    if (text.empty()) return false;
    json += '"' + json_escaped(trim(key_)) + '"';
    key_.clear();
    place_ = Place::outside;
    expects_key_ = false;
    return true;
}

}  // namespace inspan
