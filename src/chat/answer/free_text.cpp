#include "chat/answer/free_text.h"

#include "base/error.h"

namespace inspan {

std::string free_text_rule(Gbnf& grammar, std::span<const TextExit> exits, TextEnd end) {
    // The markers are the program's own, and must not fail because a schema has used up the effort.
    int64_t effort = unbounded;
    Languages languages(effort);
    const Language spaces =
        languages.repeat(languages.one_of({{'\t', '\n'}, {'\r', '\r'}, {' ', ' '}}), 0, unbounded);
    const Language before = end == TextEnd::anywhere_unless_opened ? spaces : Language::any_text;
    std::vector<Language> all;
    std::map<std::string, std::vector<Language>> by_sequel;
    for (const TextExit& exit : exits) {
        all.push_back(languages.text(exit.marker));
        if (exit.then) by_sequel[*exit.then].push_back(all.back());
    }
    const Language marked = languages.then(before, languages.any_of(all));
    const Language not_past = languages.other_than(languages.then(marked, languages.of_length(1, unbounded)));
    const auto texts_of = [&](Language texts) {
        return grammar.texts_of(languages.automaton(languages.all_of({texts, not_past})));
    };
    std::vector<std::string> choices;
    choices.reserve(by_sequel.size() + 1);
    for (const auto& [then, markers] : by_sequel)
        choices.push_back(texts_of(languages.then(before, languages.any_of(markers))) + " " + then);
    if (end != TextEnd::at_exit) choices.push_back(texts_of(languages.other_than(marked)));
    return grammar.rule("text", fmt::to_string(fmt::join(choices, " | ")));
}

}  // namespace inspan
