#include "grammar/number_range.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <ranges>

namespace inspan {
namespace {

// On either side of the point, unless a bound has more. A model must not write digits for ever.
constexpr size_t usual_digits = 20;

// The digits of a bound's magnitude.
struct Decimal {
    std::string whole;
    std::string fraction;
};

Decimal decimal_of(long double value) {
    value = std::abs(value);
    if (value == std::floor(value)) return {fmt::format("{:.0f}", value), ""};
    std::array<char, 400> buffer{};
    const std::string text(buffer.data(), std::to_chars(buffer.data(), buffer.data() + buffer.size(),
                                                        static_cast<double>(value), std::chars_format::fixed)
                                              .ptr);
    return {text.substr(0, text.find('.')), text.substr(text.find('.') + 1)};
}

// The least value that may be written, for a lower bound.
long double least_inside(NumberBound bound, bool only_integers) {
    if (only_integers && std::abs(bound.value) < 0x1p64L)
        return bound.is_exclusive ? std::floor(bound.value) + 1 : std::ceil(bound.value);
    const auto rounded = static_cast<double>(bound.value);
    const bool is_inside = bound.is_exclusive ? rounded > bound.value : rounded >= bound.value;
    return is_inside ? rounded : std::nextafter(rounded, HUGE_VAL);
}

// Of the unsigned decimals with no leading zero, those above the bound. It also holds texts that are none.
Language decimals_above(Languages& languages, const Decimal& bound, bool or_equal) {
    const Language digit = languages.one_of({{'0', '9'}});
    const auto compare = [&](char limit, Language if_equal, Language if_greater) {
        const Characters greater =
            limit == '9' ? Characters() : Characters{{static_cast<char32_t>(limit + 1), '9'}};
        return languages.any_of({languages.then(languages.text({&limit, 1}), if_equal),
                                 languages.then(languages.one_of(greater), if_greater)});
    };
    Language rest = or_equal ? Language::any_text
                             : languages.other_than(languages.repeat(languages.text("0"), 0, unbounded));
    for (const char limit : std::views::reverse(bound.fraction))
        rest = compare(limit, rest, Language::any_text);
    rest = languages.then(languages.text("."), rest);
    if (or_equal && bound.fraction.empty()) rest = languages.any_of({rest, Language::empty_text});
    Language digits = Language::any_text;
    for (const char limit : std::views::reverse(bound.whole)) {
        rest = compare(limit, rest, digits);
        digits = languages.then(digit, digits);
    }
    return languages.any_of({rest, languages.then(digit, digits)});
}

// For bounds that are not negative. Either may be infinite.
Language magnitudes_in(Languages& languages, long double least, long double most, bool only_integers) {
    if (least > most || std::isinf(least)) return Language::nothing;
    const Decimal low = decimal_of(least);
    const Decimal high = std::isinf(most) ? Decimal() : decimal_of(most);
    const Language digit = languages.one_of({{'0', '9'}});
    const auto digits = [&](int64_t fewest, size_t needed) {
        return languages.repeat(digit, fewest, static_cast<int64_t>(std::max(usual_digits, needed)));
    };
    Language shape = languages.any_of(
        {languages.text("0"), languages.then(languages.one_of({{'1', '9'}}), digits(0, low.whole.size()))});
    if (!only_integers) {
        const size_t needed = std::max(high.whole == low.whole ? high.fraction.size() : 0,
                                       least < 1e-300 ? 0 : low.fraction.size());
        shape = languages.then(
            shape, languages.repeat(languages.then(languages.text("."), digits(1, needed)), 0, 1));
    }
    return languages.all_of({shape, decimals_above(languages, low, true),
                             std::isinf(most)
                                 ? Language::any_text
                                 : languages.other_than(decimals_above(languages, high, false))});
}

}  // namespace

void NumberRange::raise(NumberBound bound) {
    if (!least || bound.value > least->value || (bound.value == least->value && bound.is_exclusive))
        least = bound;
}

void NumberRange::lower(NumberBound bound) {
    if (!most || bound.value < most->value || (bound.value == most->value && bound.is_exclusive))
        most = bound;
}

bool NumberRange::contains(long double value) const {
    return (!least || value > least->value || (value == least->value && !least->is_exclusive)) &&
           (!most || value < most->value || (value == most->value && !most->is_exclusive));
}

Language decimals_in(Languages& languages, const NumberRange& range, bool only_integers) {
    const long double least = range.least ? least_inside(*range.least, only_integers) : -HUGE_VALL;
    const long double most =
        range.most ? -least_inside({-range.most->value, range.most->is_exclusive}, only_integers) : HUGE_VALL;
    const long double above_zero = least_inside({0, true}, only_integers);
    const Language negated = magnitudes_in(languages, std::max(-most, above_zero), -least, only_integers);
    return languages.any_of({magnitudes_in(languages, std::max(least, 0.0L), most, only_integers),
                             languages.then(languages.text("-"), negated)});
}

Dfa only_multiples(const Dfa& integers, int64_t divisor) {
    if (divisor > static_cast<int64_t>(max_dfa_states / std::max<size_t>(integers.size(), 1)))
        throw Inexpressible("it is too large");
    Dfa product;
    for (const DfaState& state : integers) {
        for (int64_t remainder = 0; remainder < divisor; ++remainder) {
            product.push_back({state.accepts && remainder == 0});
            for (const auto& [target, characters] : state.moves) {
                for (const char32_t character : std::u32string_view(U"-0123456789")) {
                    if (!has_character(characters, character)) continue;
                    const int64_t next = character == '-' ? 0 : (10 * remainder + character - '0') % divisor;
                    product.back().moves[target * divisor + next].push_back({character, character});
                }
            }
        }
    }
    return without_dead_ends(std::move(product));
}

}  // namespace inspan
