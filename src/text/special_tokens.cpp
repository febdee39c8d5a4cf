#include "text/special_tokens.h"

#include <algorithm>
#include <queue>

#include "base/strings.h"

namespace inspan {
namespace {

constexpr std::string_view wide_bar = "｜";

// Those that Gemma's vocabulary adds.
bool is_html_tag(std::string_view spelling) {
    constexpr std::string_view names =
        " a b bbox blockquote body caption code div em footer h1 h2 h3 h4 h5 h6 html i iframe img li s span "
        "strong sub sup table tbody td tfoot th thead tr u ul ";
    if (!spelling.starts_with('<') || !spelling.ends_with('>')) return false;
    spelling.remove_prefix(spelling.starts_with("</") ? 2 : 1);
    spelling.remove_suffix(1);
    return names.find(" " + std::string(spelling) + " ") != std::string_view::npos;
}

// Vocabularies add ordinary words too. What marks a chat's structure is spelt like <tool_call> or [THINK].
bool stands_for_text(const SpecialToken& token) {
    const std::string_view spelling = token.spelling;
    const auto has = [&](std::string_view part) { return spelling.find(part) != std::string_view::npos; };
    const bool is_markup = (has("<") && has(">") && !is_html_tag(spelling)) || has(wide_bar) ||
                           (has("[") && has("]") && upper(spelling) == spelling);
    return !token.is_control && !is_markup;
}

// A word ends where punctuation follows a letter, so a cut there changes no token. One character has no cut.
size_t cut_of(std::string_view spelling) {
    size_t cut = 0;
    for (size_t i = 1; i < spelling.size(); ++i) {
        const auto byte = static_cast<unsigned char>(spelling[i]);
        const bool ends_word = std::isalnum(static_cast<unsigned char>(spelling[i - 1])) != 0 &&
                               (std::ispunct(byte) != 0 || spelling.substr(i).starts_with(wide_bar));
        if (ends_word || (cut == 0 && (byte & 0xC0) != 0x80)) cut = i;
    }
    return cut;
}

// `marks` are tokens, and empty fragments where plain text must be cut.
std::vector<Fragment> with_plain_text_between(std::vector<Fragment> marks, size_t size) {
    std::ranges::sort(marks, {}, [](const Fragment& mark) { return std::pair(mark.begin, mark.end); });
    marks.push_back({size, size});
    std::vector<Fragment> fragments;
    size_t done = 0;
    for (const Fragment& mark : marks) {
        if (mark.begin > done) fragments.push_back({done, mark.begin});
        if (!mark.is_plain()) fragments.push_back(mark);
        done = std::max(done, mark.end);
    }
    return fragments;
}

}  // namespace

SpecialTokens::SpecialTokens(std::vector<SpecialToken> tokens) {
    // The same sort as libllama's, so that equals come in the same order.
    std::sort(tokens.begin(), tokens.end(),
              [](const auto& a, const auto& b) { return a.spelling.size() > b.spelling.size(); });
    entries_.resize(tokens.size());
    for (int32_t rank = std::ssize(tokens) - 1; rank >= 0; --rank) {
        const SpecialToken& token = tokens[rank];
        if (token.spelling.empty()) continue;
        entries_[rank] = {token, stands_for_text(token) ? 0 : cut_of(token.spelling),
                          longest_at(token.spelling)};
        is_first_byte_[static_cast<unsigned char>(token.spelling[0])] = true;
        int64_t node = 0;
        for (const unsigned char byte : token.spelling) {
            const auto [child, is_new] = children_.emplace(node * 256 + byte, std::ssize(entry_of_node_));
            if (is_new) entry_of_node_.push_back(-1);
            node = child->second;
        }
        entry_of_node_[node] = rank;
    }
}

int32_t SpecialTokens::longest_at(std::string_view text) const {
    int32_t longest = -1;
    if (!is_first_byte_[static_cast<unsigned char>(text[0])]) return longest;
    int64_t node = 0;
    for (const unsigned char byte : text) {
        const auto child = children_.find(node * 256 + byte);
        if (child == children_.end()) break;
        node = child->second;
        if (entry_of_node_[node] >= 0) longest = entry_of_node_[node];
    }
    return longest;
}

std::vector<Fragment> SpecialTokens::partition(const MarkedText& text) const {
    const std::string_view bytes = text.bytes();
    using Match = std::pair<int32_t, size_t>;  // an entry, and where it begins
    std::priority_queue<Match, std::vector<Match>, std::greater<>> matches;
    for (size_t at = 0; at < bytes.size(); ++at) {
        if (const int32_t rank = longest_at(bytes.substr(at)); rank >= 0) matches.emplace(rank, at);
    }
    std::vector<bool> taken(bytes.size());
    const auto is_free_space = [&](size_t at) {
        return at < bytes.size() && !taken[at] && std::isspace(static_cast<unsigned char>(bytes[at])) != 0;
    };
    std::vector<Fragment> marks;
    while (!matches.empty()) {
        const auto [rank, at] = matches.top();
        matches.pop();
        const Entry& entry = entries_[rank];
        Fragment found{at, at + entry.spelling.size(), entry.id};
        if (taken[at]) continue;
        // What was taken before is no shorter, so it cannot lie wholly inside.
        const bool is_free = !taken[found.end - 1];
        if (is_free && (entry.cut == 0 || !text.has_literal(at, found.end))) {
            while (entry.strips_left && is_free_space(found.begin - 1)) --found.begin;
            while (entry.strips_right && is_free_space(found.end)) ++found.end;
            std::fill(taken.begin() + found.begin, taken.begin() + found.end, true);
            marks.push_back(found);
            continue;
        }
        if (is_free) marks.push_back({at + entry.cut, at + entry.cut});
        if (entry.shorter >= 0) matches.emplace(entry.shorter, at);
    }
    return with_plain_text_between(std::move(marks), bytes.size());
}

}  // namespace inspan
