#include "grammar/token_index.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace inspan {
namespace {

constexpr size_t longest_plain_token = 24;

// All but what ends a string of JSON, or may begin a closing tag.
const Characters& plain_characters() {
    static const Characters plain = all_but({{0, 0x1F}, {'"', '"'}, {'<', '<'}, {'\\', '\\'}});
    return plain;
}

// In characters, if it is plain.
std::optional<size_t> plain_length(std::string_view piece) {
    size_t length = 0;
    PartialCharacter partial;
    for (const char byte : piece) {
        if (!partial.add(byte)) return std::nullopt;
        if (!partial.is_whole()) continue;
        if (!has_character(plain_characters(), partial.range().first)) return std::nullopt;
        ++length;
    }
    return partial.is_whole() && length <= longest_plain_token ? std::optional(length) : std::nullopt;
}

// How many plain characters fit, if it does not matter which.
std::optional<size_t> room_for_plain(Automaton& automaton, Automaton::State* state) {
    for (size_t room = 0; room < longest_plain_token; ++room) {
        Automaton::State* next = automaton.common_target(*state, plain_characters());
        if (next == nullptr) return std::nullopt;
        if (next->is_dead()) return room;
        if (std::exchange(state, next) == next) break;
    }
    return longest_plain_token;
}

}  // namespace

TokenIndex::Trie::Trie(const Pieces& pieces, std::vector<Token> tokens) : tokens_(std::move(tokens)) {
    std::ranges::sort(tokens_, {}, [&](Token token) { return std::string_view(pieces[token]); });
    std::vector<size_t> path;
    std::string_view previous;
    // An empty piece after the last closes the path.
    for (uint32_t i = 0; i <= tokens_.size(); ++i) {
        const std::string_view piece = i < tokens_.size() ? std::string_view(pieces[tokens_[i]]) : "";
        const size_t common =
            std::ranges::mismatch(piece, std::exchange(previous, piece)).in1 - piece.begin();
        for (; path.size() > common; path.pop_back()) nodes_[path.back()].end = nodes_.size();
        for (uint32_t depth = common; depth < piece.size(); ++depth) {
            path.push_back(nodes_.size());
            nodes_.push_back({static_cast<unsigned char>(piece[depth]), depth, i});
        }
        longest_ = std::max(longest_, piece.size());
    }
    nodes_.push_back({.first_token = static_cast<uint32_t>(tokens_.size())});
}

void TokenIndex::Trie::add_allowed(Automaton& automaton, Automaton::Cursor cursor, TokenMask& mask) const {
    std::vector<Automaton::Cursor> path(longest_ + 1);
    path[0] = cursor;
    for (size_t i = 0; i + 1 < nodes_.size();) {
        const Node& node = nodes_[i];
        if (!automaton.step(path[node.depth + 1] = path[node.depth], node.byte)) {
            i = node.end;
            continue;
        }
        ++i;
        for (uint32_t place = node.first_token; place < nodes_[i].first_token; ++place)
            mask.add(tokens_[place]);
    }
}

TokenIndex::TokenIndex(Pieces pieces)
    : pieces_(std::move(pieces)),
      plain_up_to_(longest_plain_token + 1, {std::vector<uint64_t>(pieces_.size() / 64 + 1)}) {
    std::vector<Token> plain;
    std::vector<Token> others;
    for (Token token = 0; token < std::ssize(pieces_); ++token) {
        if (pieces_[token].empty()) continue;
        const std::optional<size_t> length = plain_length(pieces_[token]);
        (length ? plain : others).push_back(token);
        for (size_t room = length.value_or(SIZE_MAX); room <= longest_plain_token; ++room)
            plain_up_to_[room].add(token);
    }
    plain_ = {pieces_, std::move(plain)};
    others_ = {pieces_, std::move(others)};
}

TokenMask TokenIndex::allowed(Automaton& automaton, Automaton::Cursor cursor) const {
    const std::optional<size_t> room =
        cursor.partial.is_whole() ? room_for_plain(automaton, cursor.state) : 0;
    TokenMask mask = plain_up_to_[room.value_or(0)];
    if (!room) plain_.add_allowed(automaton, cursor, mask);
    others_.add_allowed(automaton, cursor, mask);
    return mask;
}

}  // namespace inspan
