// The numbers between two bounds, as a language of decimals with no exponent.
#pragma once

#include <optional>

#include "grammar/language.h"

namespace inspan {

struct NumberBound {
    long double value = 0;  // holds every double and every 64-bit integer exactly
    bool is_exclusive = false;
};

struct NumberRange {
    std::optional<NumberBound> least;
    std::optional<NumberBound> most;

    void raise(NumberBound bound);
    void lower(NumberBound bound);
    bool contains(long double value) const;
};

// A fraction stays inside the range when it is rounded to a double.
Language decimals_in(Languages& languages, const NumberRange& range, bool only_integers);

// The integers of that automaton that `divisor` divides. Throws Inexpressible if the result is too large.
Dfa only_multiples(const Dfa& integers, int64_t divisor);

}  // namespace inspan
