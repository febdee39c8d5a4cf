#include "text/byte_pair_encoder.h"

#include <re2/re2.h>

#include <array>
#include <numeric>
#include <queue>

#include "base/error.h"
#include "base/units.h"

namespace inspan {
namespace {

constexpr Token no_token = -1;

uint64_t pair_key(Token left, Token right) {
    return uint64_t{static_cast<uint32_t>(left)} << 32 | static_cast<uint32_t>(right);
}

// Vocabularies spell a byte as the Latin-1 character if that is visible, and number the others from U+0100.
const std::string& byte_spelling(char byte) {
    static const std::array<std::string, 256> spellings = [] {
        std::array<std::string, 256> all;
        for (int i = 0, next = 0x100; i < 256; ++i) {
            const int code = (i > ' ' && i < 0x7F) || (i > 0xA0 && i != 0xAD) ? i : next++;
            all[i] = code < 0x80 ? std::string{char(code)}
                                 : std::string{char(0xC0 | code >> 6), char(0x80 | (code & 0x3F))};
        }
        return all;
    }();
    return spellings[static_cast<unsigned char>(byte)];
}

std::unique_ptr<RE2> compile_expression(const std::string& pattern) {
    RE2::Options options;
    options.set_max_mem(64 * mebibyte);
    options.set_log_errors(false);
    auto expression = std::make_unique<RE2>(pattern, options);
    if (!expression->ok()) throw bad_input("cannot prepare the tokenizer: {:.100}", expression->error());
    return expression;
}

// RE2 cannot look ahead, which word_size makes up for, and its \s is only ASCII's.
std::string in_re2_syntax(std::string pattern) {
    RE2::Replace(&pattern, RE2::QuoteMeta(R"(\s+(?!\S)|)"), "");
    RE2::GlobalReplace(&pattern, R"(\[\^\\s)", R"([^\\t-\\r\\x85\\p{Z})");
    RE2::GlobalReplace(&pattern, R"(\\s)", R"([\\t-\\r\\x85\\p{Z}])");
    return pattern;
}

}  // namespace

BytePairEncoder::BytePairEncoder(const SplitRule& rule, std::span<const std::string_view> tokens,
                                 std::span<const std::string> merges)
    : ignores_merges_(rule.ignores_merges),
      word_(compile_expression(in_re2_syntax(rule.pattern))),
      ids_(tokens.size()),
      merges_(merges.size()) {
    for (Token token = 0; token < std::ssize(tokens); ++token) ids_.emplace(tokens[token], token);
    for (int32_t rank = 0; rank < std::ssize(merges); ++rank) {
        const std::string_view both = merges[rank];
        const size_t space = both.find(' ', 1);
        if (space == std::string_view::npos) continue;
        const std::string_view left = both.substr(0, space);
        const std::string_view right = both.substr(space + 1);
        if (const Token result = find(std::string(left).append(right)); result != no_token)
            merges_.emplace(pair_key(find(left), find(right)), Merge{rank, result});
    }
}

BytePairEncoder::~BytePairEncoder() = default;

Token BytePairEncoder::find(std::string_view spelling) const {
    const auto found = ids_.find(spelling);
    return found == ids_.end() ? no_token : found->second;
}

void BytePairEncoder::encode(std::string_view text, std::vector<Token>& tokens) const {
    while (!text.empty()) {
        const size_t size = word_size(text);
        encode_word(text.substr(0, size), tokens);
        text.remove_prefix(size);
    }
}

size_t BytePairEncoder::word_size(std::string_view text) const {
    static const RE2 space(R"([\t\v\f\x85\p{Z}])");
    absl::string_view word;
    // Only a byte that is not UTF-8 starts no word.
    if (!word_->Match(text, 0, text.size(), RE2::ANCHOR_START, &word, 1)) return 1;
    size_t last = word.size() - 1;
    while (last > 0 && (word[last] & 0xC0) == 0x80) --last;
    // \s+(?!\S): a run of spaces leaves its last to the word that follows.
    const bool leaves_last =
        last > 0 && word.size() < text.size() && RE2::FullMatch(word.substr(last), space);
    return leaves_last ? last : word.size();
}

void BytePairEncoder::encode_word(std::string_view word, std::vector<Token>& tokens) const {
    if (ignores_merges_) {
        std::string spelling;
        for (const char byte : word) spelling += byte_spelling(byte);
        if (const Token whole = find(spelling); whole != no_token) return tokens.push_back(whole);
    }
    std::vector<Token> symbols;
    for (const char byte : word) symbols.push_back(find(byte_spelling(byte)));
    // Some vocabularies leave out bytes that text never has.
    std::erase(symbols, no_token);
    merge(symbols);
    tokens.insert(tokens.end(), symbols.begin(), symbols.end());
}

// The pair of lowest rank joins first, and of equal ones the leftmost.
void BytePairEncoder::merge(std::vector<Token>& symbols) const {
    const int64_t count = std::ssize(symbols);
    std::vector<int64_t> next(count);
    std::vector<int64_t> previous(count);
    std::iota(next.begin(), next.end(), 1);
    std::iota(previous.begin(), previous.end(), -1);
    const auto merge_at = [&](int64_t left) -> const Merge* {
        if (left < 0 || symbols[left] == no_token || next[left] == count) return nullptr;
        const auto found = merges_.find(pair_key(symbols[left], symbols[next[left]]));
        return found == merges_.end() ? nullptr : &found->second;
    };
    using Candidate = std::pair<int32_t, int64_t>;
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
    const auto offer = [&](int64_t left) {
        if (const Merge* found = merge_at(left)) candidates.emplace(found->rank, left);
    };
    for (int64_t i = 0; i < count; ++i) offer(i);
    while (!candidates.empty()) {
        const auto [rank, left] = candidates.top();
        candidates.pop();
        const Merge* found = merge_at(left);
        if (found == nullptr || found->rank != rank) continue;
        symbols[left] = found->result;
        symbols[next[left]] = no_token;
        next[left] = next[next[left]];
        if (next[left] < count) previous[next[left]] = left;
        offer(previous[left]);
        offer(left);
    }
    std::erase(symbols, no_token);
}

}  // namespace inspan
