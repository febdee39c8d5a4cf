#include "grammar/language.h"

#include <algorithm>
#include <ranges>

namespace inspan {
namespace {

constexpr int64_t max_language_effort = 2'000'000;

}  // namespace

Dfa without_dead_ends(Dfa all) {
    std::vector<std::vector<size_t>> sources(all.size());
    std::vector<bool> lives(all.size());
    std::vector<size_t> open;
    for (size_t i = 0; i < all.size(); ++i) {
        for (const auto& [target, characters] : all[i].moves) sources[target].push_back(i);
        if (all[i].accepts) open.push_back(i);
    }
    while (!open.empty()) {
        const size_t state = open.back();
        open.pop_back();
        if (!lives[state]) open.insert(open.end(), sources[state].begin(), sources[state].end());
        lives[state] = true;
    }
    if (all.empty() || !lives[0]) return {};
    std::vector<size_t> places(all.size());
    for (size_t i = 1; i < all.size(); ++i) places[i] = places[i - 1] + (lives[i - 1] ? 1 : 0);
    Dfa kept;
    for (size_t i = 0; i < all.size(); ++i) {
        if (!lives[i]) continue;
        kept.push_back({all[i].accepts});
        for (auto& [target, characters] : all[i].moves) {
            if (lives[target]) kept.back().moves[places[target]] = merged(std::move(characters));
        }
    }
    return kept;
}

Languages::Languages(int64_t& effort_left) : effort_left_(effort_left) {
    // In the order of Language's values.
    for (const Node& first : {Node{Kind::nothing}, Node{Kind::empty_text, true},
                              Node{Kind::other_than, true, {Language::nothing}}})
        nodes_.push_back(&known_.emplace(first, static_cast<Language>(nodes_.size())).first->first);
}

void Languages::spend(size_t effort) {
    effort_ += static_cast<int64_t>(effort);
    effort_left_ -= static_cast<int64_t>(effort);
    if (effort_ > max_language_effort || effort_left_ < 0) throw Inexpressible("it is too complex");
}

Language Languages::add(Node made) {
    spend(1 + made.parts.size() + made.characters.size());
    const auto [entry, is_new] = known_.try_emplace(std::move(made), static_cast<Language>(nodes_.size()));
    if (is_new) nodes_.push_back(&entry->first);
    return entry->second;
}

Language Languages::one_of(const Characters& characters) {
    return characters.empty() ? Language::nothing : add({Kind::one_of, false, {}, merged(characters)});
}

Language Languages::text(std::string_view text) {
    Language rest = Language::empty_text;
    const std::u32string characters = code_points(text);
    for (const char32_t character : std::views::reverse(characters))
        rest = then(one_of({{character, character}}), rest);
    return rest;
}

// Sequences lean to the right, so that equal ones are one node.
Language Languages::then(Language first, Language second) {
    if (first == Language::nothing || second == Language::nothing) return Language::nothing;
    if (first == Language::empty_text) return second;
    if (second == Language::empty_text) return first;
    std::vector<Language> items;
    for (; node(first).kind == Kind::then; first = node(first).parts[1])
        items.push_back(node(first).parts[0]);
    items.push_back(first);
    for (const Language item : std::views::reverse(items))
        second = add({Kind::then, node(item).has_empty_text && node(second).has_empty_text, {item, second}});
    return second;
}

Language Languages::repeat(Language item, int64_t least, int64_t most) {
    if (least > most) return Language::nothing;
    if (most == 0 || item == Language::empty_text) return Language::empty_text;
    if (node(item).has_empty_text) least = 0;
    if (least == 1 && most == 1) return item;
    if (least == 0 && most == unbounded && node(item).characters == all_but({})) return Language::any_text;
    return add({Kind::repeat, least == 0, {item}, {}, least, most});
}

Language Languages::combine(Kind kind, const std::vector<Language>& given) {
    const bool is_union = kind == Kind::any_of;
    const Language neutral = is_union ? Language::nothing : Language::any_text;
    const Language decisive = is_union ? Language::any_text : Language::nothing;
    std::vector<Language> parts;
    for (const Language each : given) {
        if (each == decisive) return decisive;
        if (node(each).kind == kind) {
            parts.insert(parts.end(), node(each).parts.begin(), node(each).parts.end());
        } else if (each != neutral) {
            parts.push_back(each);
        }
    }
    std::ranges::sort(parts);
    parts.erase(std::unique(parts.begin(), parts.end()), parts.end());
    if (parts.size() < 2) return parts.empty() ? neutral : parts[0];
    const auto with_empty =
        std::ranges::count_if(parts, [&](Language part) { return node(part).has_empty_text; });
    return add({kind, is_union ? with_empty > 0 : with_empty == std::ssize(parts), parts});
}

Language Languages::other_than(Language language) {
    if (node(language).kind == Kind::other_than) return node(language).parts[0];
    return add({Kind::other_than, !node(language).has_empty_text, {language}});
}

Language Languages::of_length(int64_t least, int64_t most) {
    return repeat(one_of(all_but({})), least, most);
}

Language Languages::through(std::string_view end) {
    const Language ending = then(Language::any_text, text(end));
    return all_of({ending, other_than(then(ending, of_length(1, unbounded)))});
}

Language Languages::after(Language language, char32_t character) {
    spend(1);
    if (node(language).parts.empty()) return derive(language, character);
    const auto found = derivatives_.find({language, character});
    if (found != derivatives_.end()) return found->second;
    const Language derived = derive(language, character);
    return derivatives_[{language, character}] = derived;
}

Language Languages::derive(Language language, char32_t character) {
    const auto& [kind, has_empty_text, parts, characters, least, most] = node(language);
    switch (kind) {
        case Kind::one_of:
            return has_character(characters, character) ? Language::empty_text : Language::nothing;
        case Kind::then:
            return any_of({then(after(parts[0], character), parts[1]),
                           node(parts[0]).has_empty_text ? after(parts[1], character) : Language::nothing});
        case Kind::repeat:
            return then(after(parts[0], character), repeat(parts[0], std::max<int64_t>(least - 1, 0),
                                                           most == unbounded ? most : most - 1));
        case Kind::any_of:
        case Kind::all_of: {
            std::vector<Language> derived = parts;
            for (Language& part : derived) part = after(part, character);
            return combine(kind, derived);
        }
        case Kind::other_than: return other_than(after(parts[0], character));
        default: return Language::nothing;
    }
}

const std::u32string& Languages::cuts(Language language) {
    if (const auto found = cuts_.find(language); found != cuts_.end()) return found->second;
    std::u32string all(1, 0);
    for (const auto& [first, last] : node(language).characters) all += {first, last + 1};
    for (const Language part : node(language).parts) {
        all += cuts(part);
        if (node(language).kind == Kind::then && !node(part).has_empty_text) break;
    }
    spend(all.size());
    std::ranges::sort(all);
    all.erase(std::unique(all.begin(), all.end()), all.end());
    if (all.back() > last_character) all.pop_back();
    return cuts_[language] = std::move(all);
}

bool Languages::contains(Language language, std::string_view text) {
    if (language == Language::any_text) return true;
    for (const char32_t character : code_points(text)) language = after(language, character);
    return node(language).has_empty_text;
}

Dfa Languages::automaton(Language language) {
    std::vector<Language> states{language};
    std::map<Language, size_t> places{{language, 0}};
    Dfa all;
    while (all.size() < states.size()) {
        if (states.size() > max_dfa_states) throw Inexpressible("it is too complex");
        const Language state = states[all.size()];
        all.push_back({node(state).has_empty_text});
        const std::u32string& firsts = cuts(state);
        for (size_t i = 0; i < firsts.size(); ++i) {
            const Language next = after(state, firsts[i]);
            if (next == Language::nothing) continue;
            const auto [place, is_new] = places.try_emplace(next, states.size());
            if (is_new) states.push_back(next);
            all.back().moves[place->second].push_back(
                {firsts[i], i + 1 < firsts.size() ? firsts[i + 1] - 1 : last_character});
        }
    }
    return without_dead_ends(std::move(all));
}

}  // namespace inspan
