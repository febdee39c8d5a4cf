#include "grammar/gbnf_check.h"

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "base/error.h"
#include "grammar/characters.h"

namespace inspan {
namespace {

constexpr size_t max_repetitions = 1999;  // libllama's own limit
constexpr size_t max_gbnf_rules = 200'000;
constexpr size_t max_gbnf_elements = 4'000'000;
constexpr size_t max_gbnf_name = 128;
constexpr int max_gbnf_groups = 64;
constexpr int max_leftmost_depth = 2048;
constexpr size_t max_rule_scan = 1'000'000;
constexpr size_t max_total_scan = 50'000'000;
constexpr size_t max_stack_depth = 512;

// Rules as libllama makes them, with one for each group and each repetition.
struct GbnfRule {
    static constexpr int terminal = -1;  // any other symbol is a rule's index
    std::string_view name;               // its own, or that of the rule in which it is written
    std::vector<std::vector<int>> options;
    size_t elements = 0;
};

class GbnfParser {
public:
    GbnfParser(std::string_view text, std::string_view origin) : text_(text), origin_(origin) {}

    std::vector<GbnfRule> parse() {
        named("root");
        for (skip_space(true); at_ < text_.size(); skip_space(true)) {
            name_ = word();
            skip_space(false);
            expect(skip("::="), "::=");
            skip_space(true);
            options(named(name_), 0);
            expect(at_ == text_.size() || skip("\r") || skip("\n"), "the end of the line");
        }
        for (const GbnfRule& rule : rules_) {
            if (rule.options.empty()) throw bad_input("{}: the rule '{}' is not defined", origin_, rule.name);
        }
        return std::move(rules_);
    }

private:
    struct Item {
        int symbol = GbnfRule::terminal;
        size_t elements = 1;
        size_t weight = 1;  // libllama's measure of what repeating it costs
    };

    [[noreturn]] void fail(std::string_view problem) const {
        throw bad_input("{}: line {}: {}", origin_, 1 + std::ranges::count(text_.substr(0, at_), '\n'),
                        problem);
    }

    void expect(bool found, std::string_view what) const {
        if (!found) fail(fmt::format("expected {}", what));
    }

    char next() const { return at_ < text_.size() ? text_[at_] : '\0'; }
    bool at_digit() const { return next() >= '0' && next() <= '9'; }
    bool at_word() const {
        return at_digit() || next() == '-' || ((next() | 32) >= 'a' && (next() | 32) <= 'z');
    }

    bool skip(std::string_view text) {
        if (!text_.substr(at_).starts_with(text)) return false;
        at_ += text.size();
        return true;
    }

    void skip_space(bool lines) {
        for (;;) {
            if (next() == '#') at_ = std::min(text_.find_first_of("\r\n", at_), text_.size());
            if (next() != ' ' && next() != '\t' && !(lines && (next() == '\r' || next() == '\n'))) return;
            ++at_;
        }
    }

    std::string_view word() {
        const size_t start = at_;
        while (at_word()) ++at_;
        expect(at_ > start && at_ - start <= max_gbnf_name,
               "a rule's name, of up to 128 letters, digits and hyphens");
        return text_.substr(start, at_ - start);
    }

    int add_rule(std::string_view name) {
        if (rules_.size() == max_gbnf_rules)
            fail(fmt::format("with its repetitions it has over {} rules", max_gbnf_rules));
        rules_.push_back({name});
        return static_cast<int>(rules_.size() - 1);
    }

    int named(std::string_view name) {
        const auto found = indexes_.find(name);
        return found != indexes_.end() ? found->second : indexes_[name] = add_rule(name);
    }

    void count_elements(size_t& own, size_t more) {
        own += more;
        elements_ += more;
        if (elements_ > max_gbnf_elements)
            fail(fmt::format("with its repetitions it has over {} symbols", max_gbnf_elements));
    }

    void options(int index, int depth) {
        if (depth > max_gbnf_groups) fail(fmt::format("its groups nest more than {} deep", max_gbnf_groups));
        GbnfRule rule{name_};
        for (;; skip_space(true)) {
            rule.options.emplace_back();
            count_elements(rule.elements, 1);
            while (const std::optional<Item> item = read_item(depth)) append(rule, *item, depth);
            if (!skip("|")) break;
        }
        rules_[index] = std::move(rule);
    }

    std::optional<Item> read_item(int depth) {
        Item item;
        if (skip("\"")) {
            for (item.elements = 0; !skip("\""); ++item.elements) character();
        } else if (skip("[")) {
            skip("^");
            expect(next() != ']', "a character in the brackets");
            for (item.elements = 0; !skip("]"); ++item.elements) character();
        } else if (at_word()) {
            item.symbol = named(word());
        } else if (skip("(")) {
            skip_space(true);
            item.symbol = add_rule(name_);
            options(item.symbol, depth + 1);
            item.weight = rules_.size() - item.symbol;
            expect(skip(")"), "')'");
        } else if (next() == '<' || next() == '!') {
            fail("a grammar cannot name tokens. Write the token's text in quotes");
        } else if (!skip(".")) {
            return std::nullopt;
        }
        skip_space(depth > 0);
        return item;
    }

    void character() {
        expect(at_ < text_.size(), "a closing quote or bracket");
        if (!skip("\\")) {
            PartialCharacter partial;
            do {
                expect(at_ < text_.size() && partial.add(next()), "UTF-8");
                ++at_;
            } while (!partial.is_whole());
            return;
        }
        const int digits = skip("x") ? 2 : skip("u") ? 4 : skip("U") ? 8 : 0;
        const std::string_view allowed = digits > 0 ? "0123456789abcdefABCDEF" : "trn\\\"[]";
        for (int i = 0; i < std::max(digits, 1); ++i, ++at_)
            expect(allowed.find(next()) != std::string_view::npos, "an escape such as \\n or \\x41");
    }

    size_t count(int depth) {
        expect(at_digit(), "a count");
        size_t value = 0;
        for (; at_digit(); ++at_) value = std::min(value * 10 + next() - '0', max_repetitions + 1);
        skip_space(depth > 0);
        return value;
    }

    // SIZE_MAX stands for no upper bound.
    std::optional<std::pair<size_t, size_t>> read_counts(int depth) {
        std::pair<size_t, size_t> counts{0, SIZE_MAX};
        if (skip("+")) {
            counts.first = 1;
        } else if (skip("?")) {
            counts.second = 1;
        } else if (skip("{")) {
            skip_space(depth > 0);
            counts.first = counts.second = count(depth);
            if (skip(",")) {
                skip_space(depth > 0);
                counts.second = at_digit() ? count(depth) : SIZE_MAX;
            }
            expect(skip("}") && counts.first <= counts.second, "rising counts and '}'");
        } else if (!skip("*")) {
            return std::nullopt;
        }
        skip_space(depth > 0);
        return counts;
    }

    void append(GbnfRule& rule, Item item, int depth) {
        std::vector<int> run(item.elements > 0 ? 1 : 0, item.symbol);
        while (const auto counts = read_counts(depth)) {
            const auto [least, most] = *counts;
            expect(!run.empty(), "something to repeat");
            item.weight *= std::max<size_t>(1, most == SIZE_MAX ? least : most);
            if (item.weight > max_repetitions)
                fail(fmt::format("a count, times the groups and counts inside it, is over {}",
                                 max_repetitions));
            std::vector<int> repeated;
            for (size_t i = 0; i < least; ++i) repeated.insert(repeated.end(), run.begin(), run.end());
            int optional = GbnfRule::terminal;
            for (size_t i = 0; i < (most == SIZE_MAX ? 1 : most - least); ++i) {
                const int index = add_rule(name_);
                rules_[index].options = {run, {}};
                if (i > 0 || most == SIZE_MAX) rules_[index].options[0].push_back(i > 0 ? optional : index);
                count_elements(rules_[index].elements, item.elements + 3);
                optional = index;
            }
            if (optional != GbnfRule::terminal) repeated.push_back(optional);
            item.elements = item.elements * least + (most > least ? 1 : 0);
            run = std::move(repeated);
        }
        count_elements(rule.elements, item.elements);
        rule.options.back().insert(rule.options.back().end(), run.begin(), run.end());
    }

    const std::string_view text_;
    const std::string_view origin_;
    size_t at_ = 0;
    std::string_view name_;
    std::vector<GbnfRule> rules_;
    std::unordered_map<std::string_view, int> indexes_;
    size_t elements_ = 0;
};

// Before each character, libllama opens rules until every way has a character at its front.
class OpeningCosts {
public:
    OpeningCosts(std::vector<GbnfRule> rules, std::string_view origin)
        : rules_(std::move(rules)), origin_(origin), openings_(rules_.size()) {}

    // Each level of a stack whose rest may be empty adds its ways to those of one character.
    size_t affordable_depth() {
        size_t widest = 1;
        size_t scanned = 0;
        for (size_t index = 0; index < rules_.size(); ++index) {
            scanned += of_rule(static_cast<int>(index), 0).scanned;
            if (scanned > max_total_scan) throw too_wide(rules_[index]);
            for (const std::vector<int>& option : rules_[index].options) {
                Opening rest{.may_be_empty = true};
                for (size_t i = option.size(); i-- > 1;) {
                    Opening first = of_rule(option[i], 0);
                    if (first.may_be_empty) first.add(rest);
                    rest = checked(first, rules_[index]);
                    if (rest.may_be_empty) widest = std::max(widest, rest.ways);
                }
            }
        }
        return std::min(max_stack_depth, 4 * max_grammar_ways / widest);
    }

private:
    struct Opening {
        size_t ways = 0;
        size_t scanned = 0;  // elements that libllama passes over
        bool may_be_empty = false;

        void add(const Opening& next) {
            *this = {ways + next.ways, scanned + next.scanned, next.may_be_empty};
        }
    };
    struct Memo {
        std::optional<Opening> opening;
        bool has_begun = false;
    };

    Error too_wide(const GbnfRule& rule) const {
        return bad_input("{}: the rule '{}' has too many ways to begin or go on; the limit is {}", origin_,
                         rule.name, max_grammar_ways);
    }

    Opening checked(const Opening& opening, const GbnfRule& rule) const {
        if (opening.ways > max_grammar_ways || opening.scanned > max_rule_scan) throw too_wide(rule);
        return opening;
    }

    Opening of_rule(int index, int depth) {
        if (index == GbnfRule::terminal) return {1};
        const GbnfRule& rule = rules_[index];
        if (openings_[index].opening) return *openings_[index].opening;
        if (std::exchange(openings_[index].has_begun, true)) {
            throw bad_input("{}: the rule '{}' is left-recursive, or repeats something that may be empty",
                            origin_, rule.name);
        }
        if (depth > max_leftmost_depth) throw too_wide(rule);
        Opening all{0, rule.elements};
        for (const std::vector<int>& option : rule.options) {
            Opening own{.may_be_empty = true};
            for (size_t i = 0; i < option.size() && own.may_be_empty; ++i)
                own.add(of_rule(option[i], depth + 1));
            own.may_be_empty = own.may_be_empty || all.may_be_empty;
            all.add(own);
        }
        return *(openings_[index].opening = checked(all, rule));
    }

    const std::vector<GbnfRule> rules_;
    const std::string_view origin_;
    std::vector<Memo> openings_;
};

}  // namespace

size_t check_gbnf(std::string_view grammar, std::string_view origin) {
    if (grammar.size() > max_grammar_bytes)
        throw bad_input("{}: it is larger than {} MiB", origin, max_grammar_bytes >> 20);
    if (grammar.find('\0') != std::string_view::npos) throw bad_input("{}: it holds a zero byte", origin);
    return OpeningCosts(GbnfParser(grammar, origin).parse(), origin).affordable_depth();
}

}  // namespace inspan
