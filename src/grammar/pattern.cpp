#include "grammar/pattern.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace inspan {
namespace {

constexpr size_t max_pattern_bytes = 4096;
constexpr int max_pattern_depth = 64;

struct PatternNode {
    enum class Kind { characters, sequence, options, repeat, start, end, ahead, not_ahead };
    Kind kind;
    std::vector<PatternNode> parts;
    Characters characters;
    int64_t least = 0;
    int64_t most = 0;

    bool has(Kind sought) const {
        return kind == sought || std::ranges::any_of(parts, [&](auto& part) { return part.has(sought); });
    }
};
using PatternKind = PatternNode::Kind;

class PatternParser {
public:
    explicit PatternParser(std::u32string_view text) : rest_(text) {}

    PatternNode whole() {
        PatternNode node = options(0);
        if (!rest_.empty()) throw Inexpressible("it has a ')' too many");
        return node;
    }

private:
    bool skip(std::u32string_view text) {
        if (!rest_.starts_with(text)) return false;
        rest_.remove_prefix(text.size());
        return true;
    }

    char32_t take() {
        if (rest_.empty()) throw Inexpressible("it ends too early");
        return std::exchange(rest_, rest_.substr(1))[0];
    }

    PatternNode options(int depth) {
        if (depth > max_pattern_depth) throw Inexpressible("its groups nest too deeply");
        PatternNode node{PatternKind::options};
        do {
            node.parts.push_back({PatternKind::sequence});
            while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')')
                node.parts.back().parts.push_back(repeated(atom(depth)));
        } while (skip(U"|"));
        return node;
    }

    PatternNode atom(int depth) {
        if (skip(U"^") || skip(U"\\A")) return {PatternKind::start};
        if (skip(U"$") || skip(U"\\Z") || skip(U"\\z")) return {PatternKind::end};
        if (skip(U"(")) return group(depth);
        if (skip(U"[")) return {PatternKind::characters, {}, bracket()};
        if (skip(U"."))
            return {PatternKind::characters, {}, all_but({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})};
        if (skip(U"*") || skip(U"+") || skip(U"?")) throw Inexpressible("it repeats nothing");
        return {PatternKind::characters, {}, character()};
    }

    PatternNode group(int depth) {
        PatternNode node{skip(U"?=")   ? PatternKind::ahead
                         : skip(U"?!") ? PatternKind::not_ahead
                                       : PatternKind::sequence};
        if (skip(U"?<=") || skip(U"?<!")) throw Inexpressible("it looks behind");
        if (skip(U"?<") || skip(U"?P<")) {
            while (take() != '>') {
            }
        } else if (!skip(U"?:") && skip(U"?")) {
            throw Inexpressible("it has flags, or an unknown kind of group");
        }
        node.parts.push_back(options(depth + 1));
        take();
        return node;
    }

    Characters bracket() {
        const bool is_negated = skip(U"^");
        const auto single = [](const Characters& set) {
            return set.size() == 1 && set[0].first == set[0].last;
        };
        Characters all;
        while (!skip(U"]")) {
            Characters next = character();
            if (single(next) && !rest_.starts_with(U"-]") && skip(U"-")) {
                const Characters last = character();
                if (!single(last) || last[0].last < next[0].first)
                    throw Inexpressible("it has a wrong range");
                next[0].last = last[0].last;
            }
            all.insert(all.end(), next.begin(), next.end());
        }
        return is_negated ? all_but(all) : all;
    }

    Characters character() {
        const bool is_escaped = skip(U"\\");
        char32_t code = take();
        if (!is_escaped) return {{code, code}};
        switch (code) {
            case 'd': return {{'0', '9'}};
            case 'D': return all_but({{'0', '9'}});
            case 'w': return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
            case 'W': return all_but({{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
            case 's': return spaces();
            case 'S': return all_but(spaces());
            case 'x': code = hexadecimal(2); break;
            case 'u': code = unicode_escape(); break;
            default: code = plain_escape(code);
        }
        return {{code, code}};
    }

    static Characters spaces() {
        Characters all{{'\t', '\r'}, {0x2000, 0x200A}};
        for (const char32_t space : std::u32string_view(U" \u00A0\u1680\u2028\u2029\u202F\u205F\u3000\uFEFF"))
            all.push_back({space, space});
        return all;
    }

    static char32_t plain_escape(char32_t code) {
        if (const size_t at = std::u32string_view(U"0tnvfr").find(code); at != std::u32string_view::npos)
            return at == 0 ? 0 : '\t' + at - 1;
        if (code < 0x80 && std::isalnum(static_cast<int>(code)) != 0)
            throw Inexpressible(fmt::format("it uses \\{}", static_cast<char>(code)));
        return code;
    }

    char32_t unicode_escape() {
        const bool is_braced = skip(U"{");
        const char32_t code = hexadecimal(is_braced ? std::min<size_t>(rest_.find('}'), 6) : 4);
        if ((is_braced && !skip(U"}")) || code > last_character || (code >= 0xD800 && code <= 0xDFFF))
            throw Inexpressible("it has an escape that is no character");
        return code;
    }

    char32_t hexadecimal(size_t digits) {
        char32_t code = 0;
        for (size_t i = 0; i < digits; ++i) {
            const size_t at = std::u32string_view(U"0123456789abcdefABCDEF").find(take());
            if (at == std::u32string_view::npos) throw Inexpressible("it has a wrong escape");
            code = code * 16 + (at < 16 ? at : at - 6);
        }
        return code;
    }

    int64_t count(int64_t fallback) {
        if (rest_.empty() || rest_[0] < '0' || rest_[0] > '9') return fallback;
        int64_t value = 0;
        while (!rest_.empty() && rest_[0] >= '0' && rest_[0] <= '9')
            value = std::min<int64_t>(value * 10 + take() - '0', INT32_MAX);
        return value;
    }

    // A brace that opens no count is an ordinary character.
    bool read_counts(PatternNode& node) {
        const std::u32string_view before = rest_;
        if (const int64_t least = skip(U"{") ? count(-1) : -1; least >= 0) {
            node.least = least;
            node.most = skip(U",") ? count(unbounded) : node.least;
            if (node.most < node.least) throw Inexpressible("it has counts out of order");
            if (skip(U"}")) return true;
        }
        rest_ = before;
        return false;
    }

    PatternNode repeated(PatternNode item) {
        PatternNode node{PatternKind::repeat, {}, {}, 0, unbounded};
        if (skip(U"+")) {
            node.least = 1;
        } else if (skip(U"?")) {
            node.most = 1;
        } else if (!skip(U"*") && !read_counts(node)) {
            return item;
        }
        skip(U"?");  // being lazy changes no match's success
        node.parts.push_back(std::move(item));
        return node;
    }

    std::u32string_view rest_;
};

// An assertion is about all the text that follows it, so each node is translated with the language of that
// text, `rest`. `at_start` says whether anything has been read before.
class PatternTranslator {
public:
    explicit PatternTranslator(Languages& languages) : languages_(languages) {}

    Language translate(const PatternNode& node, Language rest, bool at_start) {
        switch (node.kind) {
            case PatternKind::characters: return languages_.then(languages_.one_of(node.characters), rest);
            case PatternKind::sequence: return sequence(node.parts, rest, at_start);
            case PatternKind::options: return options(node, rest, at_start);
            case PatternKind::repeat:
                if (asserts(node)) throw Inexpressible("it repeats an anchor or a look-ahead");
                return languages_.then(languages_.repeat(alone(node.parts[0]), node.least, node.most), rest);
            case PatternKind::start: return at_start ? rest : Language::nothing;
            case PatternKind::end: return languages_.all_of({rest, Language::empty_text});
            default:
                const Language ahead = translate(node.parts[0], Language::any_text, at_start);
                return languages_.all_of(
                    {rest, node.kind == PatternKind::ahead ? ahead : languages_.other_than(ahead)});
        }
    }

private:
    static bool asserts(const PatternNode& node) {
        return node.kind > PatternKind::repeat || std::ranges::any_of(node.parts, asserts);
    }

    Language alone(const PatternNode& node) { return translate(node, Language::empty_text, false); }

    Language options(const PatternNode& node, Language rest, bool at_start) {
        const bool shares_rest = !asserts(node);
        std::vector<Language> all(node.parts.size());
        for (size_t i = 0; i < all.size(); ++i)
            all[i] = translate(node.parts[i], shares_rest ? Language::empty_text : rest, at_start);
        return languages_.then(languages_.any_of(all), shares_rest ? rest : Language::empty_text);
    }

    Language sequence(const std::vector<PatternNode>& parts, Language rest, bool at_start) {
        const auto reads = [](const PatternNode& part) { return part.kind <= PatternKind::repeat; };
        const auto first_read = std::ranges::find_if(parts, reads) - parts.begin();
        for (auto i = std::ssize(parts) - 1; i >= 0; --i) {
            if (i > first_read && parts[i].has(PatternKind::start)) throw Inexpressible("it has a late '^'");
            rest = translate(parts[i], rest, at_start);
        }
        return rest;
    }

    Languages& languages_;
};

}  // namespace

Language read_pattern(Languages& languages, std::string_view pattern) {
    if (pattern.size() > max_pattern_bytes)
        throw Inexpressible(fmt::format("it is longer than {} bytes", max_pattern_bytes));
    const PatternNode root = PatternParser(code_points(pattern)).whole();
    PatternTranslator translator(languages);
    const Language later = translator.translate(root, Language::any_text, false);
    if (!root.has(PatternKind::start)) return languages.then(Language::any_text, later);
    return languages.any_of({translator.translate(root, Language::any_text, true),
                             languages.then(languages.of_length(1, unbounded), later)});
}

}  // namespace inspan
