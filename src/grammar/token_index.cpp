#include "grammar/token_index.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace inspan {
namespace {

constexpr size_t longest_sliced_token = 32;

// A token goes into the first that holds its characters. The last holds those of all the others, and lacks
// only what ends a string of JSON, or may begin a closing tag.
std::vector<Characters> slice_characters() {
    return {{{'a', 'z'}},
            {{'A', 'Z'}, {'a', 'z'}},
            {{' ', ' '}, {'A', 'Z'}, {'a', 'z'}},
            {{' ', ' '}, {'A', 'Z'}, {'a', 'z'}, {0x80, last_character}},
            {{'-', '.'}, {'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}},
            all_but({{0, 0x1F}, {'"', '"'}, {'<', '<'}, {'\\', '\\'}})};
}

// In characters, if it is short, and made of these.
std::optional<size_t> length_in(const Characters& characters, std::string_view piece) {
    size_t length = 0;
    PartialCharacter partial;
    for (const char byte : piece) {
        if (!partial.add(byte)) return std::nullopt;
        if (!partial.is_whole()) continue;
        if (!has_character(characters, partial.range().first)) return std::nullopt;
        ++length;
    }
    return partial.is_whole() && length <= longest_sliced_token ? std::optional(length) : std::nullopt;
}

// How many of these characters fit, if it does not matter which.
std::optional<size_t> room_for(const Characters& characters, Automaton& automaton, Automaton::State* state) {
    for (size_t room = 0; room < longest_sliced_token; ++room) {
        Automaton::State* next = automaton.common_target(*state, characters);
        if (next == nullptr) return std::nullopt;
        if (next->is_dead()) return room;
        if (std::exchange(state, next) == next) break;
    }
    return longest_sliced_token;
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
        Automaton::Cursor next = path[node.depth];
        if (!automaton.step(next, node.byte)) {
            i = node.end;
            continue;
        }
        path[node.depth + 1] = next;
        ++i;
        for (uint32_t place = node.first_token; place < nodes_[i].first_token; ++place)
            mask.add(tokens_[place]);
    }
}

TokenIndex::TokenIndex(Pieces pieces) : pieces_(std::move(pieces)) {
    std::vector<Token> rest;
    for (Token token = 0; token < std::ssize(pieces_); ++token) {
        if (!pieces_[token].empty()) rest.push_back(token);
    }
    for (const Characters& characters : slice_characters()) {
        std::vector<TokenMask> up_to(longest_sliced_token + 1, TokenMask::none_of(pieces_.size()));
        std::vector<Token> own;
        std::erase_if(rest, [&](Token token) {
            const std::optional<size_t> length = length_in(characters, pieces_[token]);
            if (!length) return false;
            up_to[*length].add(token);
            own.push_back(token);
            return true;
        });
        for (size_t room = 1; room < up_to.size(); ++room) up_to[room].add(up_to[room - 1]);
        slices_.push_back({characters, std::move(up_to), {pieces_, std::move(own)}});
    }
    others_ = {pieces_, std::move(rest)};
}

TokenMask TokenIndex::allowed(Automaton& automaton, Automaton::Cursor cursor) const {
    TokenMask mask = TokenMask::none_of(pieces_.size());
    const std::optional<size_t> room_for_all =
        cursor.partial.is_whole() ? room_for(slices_.back().characters, automaton, cursor.state) : 0;
    for (const Slice& slice : slices_) {
        const std::optional<size_t> room =
            room_for_all ? room_for_all : room_for(slice.characters, automaton, cursor.state);
        if (!room) slice.trie.add_allowed(automaton, cursor, mask);
        if (room > 0U) mask.add(slice.up_to[*room]);
    }
    others_.add_allowed(automaton, cursor, mask);
    return mask;
}

}  // namespace inspan
