#include "grammar/gbnf.h"

#include <algorithm>

#include "base/error.h"
#include "grammar/gbnf_check.h"

namespace inspan {
namespace {

// libllama makes a rule for each repetition, so larger counts are written in this base.
constexpr int64_t repetition_base = 128;
constexpr size_t small_automaton = 256;
constexpr size_t bytes_per_state = 64;
constexpr int max_factoring_depth = 256;
constexpr size_t max_building_steps = 4'000'000;

std::string gbnf_escaped(char32_t character, std::string_view special) {
    const auto code = static_cast<uint32_t>(character);
    if (code >= ' ' && code < 0x7F && special.find(static_cast<char>(code)) == std::string_view::npos)
        return {static_cast<char>(code)};
    return code < 0x100 ? fmt::format("\\x{:02X}", code) : fmt::format("\\U{:08X}", code);
}

}  // namespace

std::string gbnf_literal(std::string_view text) {
    std::string literal = "\"";
    for (const char32_t character : code_points(text)) {
        literal += character == '"'   ? "\\\""
                   : character > 0x7F ? as_utf8(character)
                                      : gbnf_escaped(character, "\\");
    }
    return literal + '"';
}

std::string gbnf_class(const Characters& characters) {
    std::string text = "[";
    for (const auto& [first, last] : characters) {
        text += gbnf_escaped(first, "\\[]^-");
        if (last != first) text += '-' + gbnf_escaped(last, "\\[]^-");
    }
    return text + ']';
}

std::string Gbnf::rule(std::string_view hint, const std::string& body) {
    if (const auto found = names_.find(body); found != names_.end()) return found->second;
    const std::string name = declare(hint);
    define(name, body);
    return names_[body] = name;
}

std::string Gbnf::declare(std::string_view hint) {
    std::string name;
    for (const unsigned char letter : hint.substr(0, 24))
        name += letter < 0x80 && std::isalnum(letter) != 0 ? static_cast<char>(letter) : '-';
    return fmt::format("{}-{}", name, ++declared_);
}

// libllama reads on into the next line after a body that is empty, or ends in an empty option.
void Gbnf::define(const std::string& name, const std::string& body) {
    const size_t last = body.find_last_not_of(' ');
    text_ += fmt::format("{} ::= {}{}\n", name, body,
                         last == std::string::npos || body[last] == '|' ? "\"\"" : "");
    if (text_.size() > max_grammar_bytes)
        throw bad_input("the schemas make a grammar of more than {} MiB", max_grammar_bytes >> 20);
}

std::string Gbnf::once(const std::string& key, const std::function<std::string()>& make) {
    if (const auto found = made_.find(key); found != made_.end()) return found->second;
    const std::string made = make();
    return made_[key] = made;
}

void Gbnf::count_steps(size_t steps) {
    steps_ += steps;
    if (steps_ > max_building_steps) throw bad_input("the schemas are too complex to make a grammar of");
}

std::string Gbnf::one_of(std::vector<Sequence> options) {
    std::ranges::sort(options);
    options.erase(std::unique(options.begin(), options.end()), options.end());
    if (options.empty()) return "";
    if (options.size() == 1 && options[0].size() == 1) return options[0][0];
    return rule("of", factor(options, 0, 0));
}

// The options are sorted, and agree before `start`.
std::string Gbnf::factor(std::span<const Sequence> options, size_t start, int depth) {
    std::vector<std::string> branches;
    while (!options.empty()) {
        const Sequence& first = options[0];
        const auto agree = [&](const Sequence& other, size_t at) {
            return at < first.size() && at < other.size() && other[at] == first[at];
        };
        size_t count = 1;
        while (count < options.size() && depth < max_factoring_depth && agree(options[count], start)) ++count;
        std::string& branch = branches.emplace_back();
        size_t end = start;
        for (; agree(options[count - 1], end); ++end) branch += first[end] + ' ';
        if (count > 1) branch += rule("of", factor(options.first(count), end, depth + 1));
        options = options.subspan(count);
    }
    return fmt::format("{}", fmt::join(branches, " | "));
}

std::string Gbnf::one_of_texts(std::span<const std::string> texts) {
    if (texts.size() == 1) return gbnf_literal(texts[0]);
    std::vector<Sequence> options;
    for (const std::string& text : texts) {
        count_steps(text.size());
        Sequence& option = options.emplace_back();
        for (const char32_t character : code_points(text)) option.push_back(gbnf_literal(as_utf8(character)));
    }
    return one_of(std::move(options));
}

std::string Gbnf::exactly(const std::string& item, int64_t count) {
    if (count <= repetition_base)
        return count == 0 ? "\"\"" : rule("run", fmt::format("{}{{{}}}", item, count));
    return exactly(exactly(item, repetition_base), count / repetition_base) + ' ' +
           exactly(item, count % repetition_base);
}

// Either all the whole blocks and at most the remainder, or fewer of them and less than a block.
std::string Gbnf::up_to(const std::string& item, int64_t count) {
    if (count == 0) return "\"\"";
    if (count == unbounded) return item + '*';
    if (count <= 2 * repetition_base) return rule("run", fmt::format("{}{{0,{}}}", item, count));
    const std::string block = exactly(item, repetition_base);
    const int64_t blocks = count / repetition_base;
    const std::string all = exactly(block, blocks) + ' ' + up_to(item, count % repetition_base);
    const std::string fewer = up_to(block, blocks - 1);
    return rule("run", fmt::format("{} | {} {}", all, fewer, up_to(item, repetition_base - 1)));
}

std::string Gbnf::repeat(const std::string& item, int64_t least, int64_t most) {
    if (least > most) return "";
    const std::string name = rule("item", item);
    const std::string first = exactly(name, least);
    return first + ' ' + up_to(name, most == unbounded ? most : most - least);
}

std::string Gbnf::texts_of(const Dfa& automaton, const Speller& spell) {
    // Other rules cannot be left out, so half the room is theirs.
    if (automaton.size() > small_automaton &&
        text_.size() + automaton.size() * bytes_per_state > max_grammar_bytes / 2)
        throw Inexpressible("the grammar would be too large");
    std::vector<std::string> names(automaton.size());
    for (std::string& name : names) name = declare("s");
    std::map<Characters, std::string> spelt;
    for (size_t i = 0; i < automaton.size(); ++i) {
        std::vector<std::string> options(automaton[i].accepts ? 1 : 0);
        for (const auto& [target, characters] : automaton[i].moves) {
            std::string& spelling = spelt[characters];
            if (spelling.empty()) spelling = rule("c", spell(characters));
            options.push_back(spelling + ' ' + names[target]);
        }
        define(names[i], fmt::format("{}", fmt::join(options, " | ")));
    }
    return names.empty() ? "" : names[0];
}

std::string Gbnf::text_through(std::string_view end) {
    return once(fmt::format("through {}", end), [&] {
        // The ends are the program's own, and must not fail because a pattern has used up the effort.
        int64_t effort = unbounded;
        Languages languages(effort);
        return texts_of(languages.automaton(languages.through(end)));
    });
}

std::string Gbnf::finish(std::string_view root) const {
    return fmt::format("{}root ::= {}\n", text_, root);
}

}  // namespace inspan
