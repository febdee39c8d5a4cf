#include "support/grammars.h"

#include "grammar/automaton.h"

namespace inspan::test {
namespace {

struct Fit {
    size_t bytes = 0;
    bool is_whole = false;
};

Fit fit(const std::string& grammar, std::string_view text) {
    // Tests ask many times about one grammar.
    static std::pair<std::string, std::unique_ptr<Automaton>> last;
    if (!last.second || last.first != grammar) last = {grammar, std::make_unique<Automaton>(grammar)};
    Automaton& automaton = *last.second;
    Automaton::Cursor cursor{automaton.state_of(*automaton.start())};
    size_t bytes = 0;
    while (bytes < text.size() && automaton.step(cursor, text[bytes])) ++bytes;
    return {bytes, bytes == text.size() && cursor.state->accepts && cursor.partial.is_whole()};
}

}  // namespace

bool grammar_accepts(const std::string& grammar, std::string_view text) {
    return fit(grammar, text).is_whole;
}

size_t grammar_fitting_bytes(const std::string& grammar, std::string_view text) {
    return fit(grammar, text).bytes;
}

}  // namespace inspan::test
