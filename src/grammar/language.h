// Regular languages, with intersection and complement, and their deterministic automata. A grammar made
// from one is never ambiguous, however its expression was written.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>

#include "grammar/characters.h"

namespace inspan {

constexpr int64_t unbounded = INT64_MAX;

// Every state leads to an accepting one. The first is the start; there is none if no text fits.
struct DfaState {
    bool accepts = false;
    std::map<size_t, Characters> moves;  // by the state that they lead to
};
using Dfa = std::vector<DfaState>;
constexpr size_t max_dfa_states = 16'000;

// Drops the states that lead to no accepting one.
Dfa without_dead_ends(Dfa all);

// For what no grammar of a sensible size expresses.
struct Inexpressible : std::runtime_error {
    using std::runtime_error::runtime_error;
};

enum class Language { nothing, empty_text, any_text };

// Makes and keeps languages. Any function may throw Inexpressible.
class Languages {
public:
    // Each step of work takes one from `effort_left`.
    explicit Languages(int64_t& effort_left);

    Language one_of(const Characters& characters);
    Language text(std::string_view text);
    Language then(Language first, Language second);
    Language repeat(Language item, int64_t least, int64_t most);
    Language any_of(const std::vector<Language>& options) { return combine(Kind::any_of, options); }
    Language all_of(const std::vector<Language>& demands) { return combine(Kind::all_of, demands); }
    Language other_than(Language language);

    Language of_length(int64_t least, int64_t most);
    // The texts that end with `end`, and hold it nowhere else.
    Language through(std::string_view end);

    bool contains(Language language, std::string_view text);
    Dfa automaton(Language language);

private:
    enum class Kind { nothing, empty_text, one_of, then, repeat, any_of, all_of, other_than };
    struct Node {
        Kind kind;
        bool has_empty_text = false;
        std::vector<Language> parts;
        Characters characters;
        int64_t least = 0;
        int64_t most = 0;
        auto operator<=>(const Node&) const = default;
    };

    const Node& node(Language language) const { return *nodes_[static_cast<size_t>(language)]; }
    void spend(size_t effort);
    Language add(Node made);
    Language combine(Kind kind, const std::vector<Language>& given);
    // Brzozowski's derivative: what may follow that character.
    Language after(Language language, char32_t character);
    Language derive(Language language, char32_t character);
    // The characters at which the derivative may change.
    const std::u32string& cuts(Language language);

    int64_t& effort_left_;
    int64_t effort_ = 0;
    std::map<Node, Language> known_;
    std::vector<const Node*> nodes_;
    std::map<std::pair<Language, char32_t>, Language> derivatives_;
    std::map<Language, std::u32string> cuts_;
};

}  // namespace inspan
