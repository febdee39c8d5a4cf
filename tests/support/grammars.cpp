#include "support/grammars.h"

#include <random>

#include "grammar/automaton.h"

namespace inspan::test {
namespace {

struct Fit {
    size_t bytes = 0;
    bool is_whole = false;
};

// Tests ask many times about one grammar.
Automaton& automaton_of(const std::string& grammar) {
    static std::pair<std::string, std::unique_ptr<Automaton>> last;
    if (!last.second || last.first != grammar) last = {grammar, std::make_unique<Automaton>(grammar)};
    return *last.second;
}

Fit fit(const std::string& grammar, std::string_view text) {
    Automaton& automaton = automaton_of(grammar);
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

std::optional<std::string> random_text_of(const std::string& grammar, uint64_t seed, size_t most_bytes) {
    Automaton& automaton = automaton_of(grammar);
    Automaton::Cursor cursor{automaton.state_of(*automaton.start())};
    std::mt19937_64 random(seed);
    std::string text;
    while (text.size() < most_bytes) {
        const bool may_end = cursor.state->accepts && cursor.partial.is_whole();
        if (may_end && (!cursor.state->can_go_on() || random() % 4 == 0)) return text;
        // A byte that leads where few others do, such as the next of a closing tag, is as likely as all of
        // those.
        std::vector<std::pair<Automaton::State*, std::string>> ways;
        for (int byte = 0; byte < 256; ++byte) {
            Automaton::Cursor next = cursor;
            if (!automaton.step(next, byte)) continue;
            auto way = std::ranges::find(ways, next.state, [](const auto& each) { return each.first; });
            if (way == ways.end()) way = ways.insert(way, {next.state, ""});
            way->second += static_cast<char>(byte);
        }
        if (ways.empty()) break;
        const auto rarest =
            std::ranges::min_element(ways, {}, [](const auto& each) { return each.second.size(); });
        const bool is_text =
            std::ranges::any_of(ways, [](const auto& each) { return each.second.size() > 100; });
        const std::string& bytes =
            (is_text && random() % 2 == 0 ? *rarest : ways[random() % ways.size()]).second;
        text += bytes[random() % bytes.size()];
        automaton.step(cursor, text.back());
    }
    return std::nullopt;
}

}  // namespace inspan::test
