#include "chat/answer/free_text.h"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "base/error.h"
#include "chat/answer/pattern.h"

namespace inspan {
namespace {

std::string_view character_at(std::string_view text, size_t at) {
    size_t end = at + 1;
    while (end < text.size() && (text[end] & 0xC0) == 0x80) ++end;
    return text.substr(at, end - at);
}

std::string class_member(std::string_view character) {
    return character.size() == 1 ? fmt::format("\\x{:02X}", static_cast<int>(character[0]))
                                 : std::string(character);
}

// A rule for each start of a marker: the states of an Aho-Corasick automaton. Every rule ends in another, so
// the engine's stack does not grow with the text.
class FreeText {
public:
    FreeText(Gbnf& grammar, std::span<const TextExit> exits, TextEnd end)
        : exits_(exits), is_anchored_(end == TextEnd::anywhere_unless_opened) {
        states_[""] = grammar.declare("text");
        for (const TextExit& exit : exits) {
            for (size_t at = 0; at < exit.marker.size(); at += character_at(exit.marker, at).size()) {
                characters_.insert(character_at(exit.marker, at));
                std::string& name = states_[exit.marker.substr(0, at)];
                if (name.empty()) name = grammar.declare("text");
            }
        }
        if (is_anchored_)
            for (const char& space : white_space) characters_.emplace(&space, 1);
        elsewhere_ = is_anchored_ ? grammar.rule("any-text", R"([^\x00]*)") : start();
        for (const auto& [seen, name] : states_)
            grammar.define(name, body(seen) + (end == TextEnd::at_exit ? "" : " | \"\""));
    }

    const std::string& start() const { return states_.at(""); }

private:
    std::optional<std::string> after(std::string_view seen) const {
        if (is_anchored_ && seen.size() == 1 && white_space.find(seen) != white_space.npos) return start();
        for (size_t from = 0; from < (is_anchored_ ? 1 : seen.size()); ++from)
            if (const auto exit = std::ranges::find(exits_, seen.substr(from), &TextExit::marker);
                exit != exits_.end())
                return exit->then;
        for (size_t from = 0; from < (is_anchored_ ? 1 : seen.size()); ++from)
            if (const auto state = states_.find(seen.substr(from)); state != states_.end())
                return state->second;
        return elsewhere_;
    }

    std::string body(const std::string& seen) const {
        std::string choices;
        std::string taken = class_member({"\0", 1});
        for (const std::string_view character : characters_) {
            const std::optional<std::string> next = after(seen + std::string(character));
            if (next == elsewhere_) continue;
            taken += class_member(character);
            if (next) choices += fmt::format("{} {} | ", gbnf_literal(character), *next);
        }
        return fmt::format("{}[^{}] {}", choices, taken, elsewhere_);
    }

    std::span<const TextExit> exits_;
    bool is_anchored_;
    std::map<std::string, std::string, std::less<>> states_;  // rules, by how much of a marker has been seen
    std::set<std::string_view> characters_;
    std::string elsewhere_;
};

}  // namespace

std::string free_text_rule(Gbnf& grammar, std::span<const TextExit> exits, TextEnd end) {
    return FreeText(grammar, exits, end).start();
}

}  // namespace inspan
