#include "formats/split_rules.h"

#include <fmt/format.h>

namespace inspan {

const std::vector<SplitRule>& split_rules() {
    static const std::vector<SplitRule> rules = [] {
        const std::string contractions = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
        const std::string opener = R"([^\r\n\p{L}\p{N}]?)";
        const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
        const auto by_letters = [&](const char* letter, const char* digits, const char* neither) {
            return fmt::format(R"({}|{}{}+|{}| ?[^\s{}]+[\r\n]*{})", contractions, opener, letter, digits,
                               neither, spaces);
        };
        const auto by_case = [&](const std::string& ending, const char* digits) {
            return fmt::format(R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|{4}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{5})",
                               opener, R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])",
                               ending, digits, spaces);
        };
        const std::string cl100k = by_letters(R"(\p{L})", R"(\p{N}{1,3})", R"(\p{L}\p{N})");
        const std::string o200k = by_case(contractions + "?", R"(\p{N}{1,3})");
        return std::vector<SplitRule>{
            {"qwen2", by_letters(R"(\p{L})", R"(\p{N})", R"(\p{L}\p{N})"), false},
            {"qwen35", by_letters(R"([\p{L}\p{M}])", R"(\p{N})", R"(\p{L}\p{M}\p{N})"), false},
            {"dbrx", cl100k, false},
            {"llama-bpe", cl100k, true},
            {"glm4", cl100k, true, true},
            {"gpt-4o", o200k, true, true},
            {"minimax-m2", o200k, false, true},
            {"tekken", by_case("", R"(\p{N})"), true, true}};
    }();
    return rules;
}

}  // namespace inspan
