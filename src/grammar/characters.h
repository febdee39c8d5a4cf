// Unicode code points, and sets of them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace inspan {

constexpr char32_t last_character = 0x10FFFF;

struct CharacterRange {
    char32_t first;
    char32_t last;
    auto operator<=>(const CharacterRange&) const = default;
};
using Characters = std::vector<CharacterRange>;

// In rising order, with no two ranges touching.
Characters merged(Characters characters);
Characters all_but(const Characters& characters);
bool has_character(const Characters& characters, char32_t character);

// Throws bad_input unless the text is UTF-8.
std::u32string code_points(std::string_view text);
std::string as_utf8(char32_t character);

// A character of UTF-8, read byte by byte.
class PartialCharacter {
public:
    // False for a byte that cannot come next. Overlong forms and surrogates cannot.
    bool add(unsigned char byte);
    bool is_whole() const { return missing_ == 0; }
    // What it can still become.
    CharacterRange range() const { return range_; }

private:
    CharacterRange range_{};
    int missing_ = 0;
};

}  // namespace inspan
