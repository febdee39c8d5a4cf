#include "grammar/characters.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/error.h"

namespace inspan {

Characters merged(Characters characters) {
    std::ranges::sort(characters);
    Characters result;
    for (const CharacterRange& range : characters) {
        if (!result.empty() && range.first <= result.back().last + 1) {
            result.back().last = std::max(result.back().last, range.last);
        } else {
            result.push_back(range);
        }
    }
    return result;
}

Characters all_but(const Characters& characters) {
    Characters result;
    char32_t next = 0;
    for (const auto& [first, last] : merged(characters)) {
        if (first > next) result.push_back({next, first - 1});
        next = last + 1;
    }
    if (next <= last_character) result.push_back({next, last_character});
    return result;
}

bool has_character(const Characters& characters, char32_t character) {
    return std::ranges::any_of(characters, [&](CharacterRange range) {
        return range.first <= character && character <= range.last;
    });
}

std::u32string code_points(std::string_view text) {
    std::u32string result;
    PartialCharacter partial;
    const bool is_sound = std::ranges::all_of(text, [&](char byte) {
        if (!partial.add(byte)) return false;
        if (partial.is_whole()) result += partial.range().first;
        return true;
    });
    if (!is_sound || !partial.is_whole()) throw bad_input("a grammar cannot hold text that is not UTF-8");
    return result;
}

std::string as_utf8(char32_t character) {
    if (character < 0x80) return {static_cast<char>(character)};
    const int more = character < 0x800 ? 1 : character < 0x10000 ? 2 : 3;
    std::string text{static_cast<char>(0xFF80 >> more | character >> 6 * more)};
    for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (character >> 6 * i & 0x3F));
    return text;
}

bool PartialCharacter::add(unsigned char byte) {
    static constexpr std::array<CharacterRange, 4> by_length{
        {{0, 0x7F}, {0x80, 0x7FF}, {0x800, 0xFFFF}, {0x10000, last_character}}};
    const int ones = std::countl_one(byte);
    if ((ones == 1) == is_whole() || ones > 4) return false;
    char32_t bits = byte & 0x7F >> ones;
    if (is_whole()) {
        missing_ = std::max(ones - 1, 0);
        range_ = byte == 0xED ? CharacterRange{0xD000, 0xD7FF} : by_length[missing_];
    } else {
        bits |= range_.first >> 6 * missing_-- << 6;
    }
    range_ = {std::max<char32_t>(range_.first, bits << 6 * missing_),
              std::min<char32_t>(range_.last, ((bits + 1) << 6 * missing_) - 1)};
    return range_.first <= range_.last;
}

}  // namespace inspan
