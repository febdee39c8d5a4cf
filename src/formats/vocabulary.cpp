#include "formats/vocabulary.h"

#include <algorithm>
#include <unordered_map>

#include "base/error.h"
#include "base/json.h"
#include "formats/checkpoint.h"
#include "formats/split_rules.h"

namespace inspan {
namespace {

using TokenIds = std::unordered_map<std::string, int64_t>;

Json read_if_present(const Path& path) {
    return std::filesystem::exists(path) ? read_config_json(path) : Json();
}

// The steps of a normaliser, pre-tokeniser or post-processor, which may be one step or a sequence.
std::vector<Fields> steps_of(const Fields& tokenizer, std::string_view part, std::string_view list) {
    const Fields whole = tokenizer.object(part);
    if (!whole.has(list)) return tokenizer.has(part) ? std::vector{whole} : std::vector<Fields>{};
    std::vector<Fields> steps;
    for (const Json& step : whole.list(list)) steps.emplace_back(step, whole.origin());
    return steps;
}

// GGUF only names the rule that cuts text, so the checkpoint's must be one that has a name.
std::string splitter_of(const Fields& tokenizer) {
    std::string rule;
    for (const Fields& step : steps_of(tokenizer, "pre_tokenizer", "pretokenizers")) {
        const std::string type = step.text("type");
        if (type == "Split") {
            rule += step.object("pattern").text("Regex", "?");
        } else if (type == "ByteLevel") {
            if (step.flag("add_prefix_space", false)) rule += "<space>";
            if (step.flag("use_regex", true)) rule += "<gpt-2>";
        } else {
            rule +=
                type == "Digits" && step.flag("individual_digits", false) ? "<digits>" : "<" + type + "?>";
        }
    }
    if (rule == "<gpt-2>") return "gpt-2";
    if (rule == "<digits><gpt-2>") return "smollm";
    const bool ignores_merges = tokenizer.object("model").flag("ignore_merges", false);
    const SplitRule* nearest = nullptr;
    for (const SplitRule& known : split_rules()) {
        if (known.pattern != rule) continue;
        if (known.ignores_merges == ignores_merges) return known.name;
        nearest = &known;
    }
    if (nearest != nullptr) return nearest->name;
    if (rule.starts_with(
            R"(\p{N}{1,3}[一-龥぀-ゟ゠-ヿ]+[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|)"))
        return "deepseek-v3";
    if (rule.starts_with("[\r\n]\\s?[A-Za-zµÀ-Ö") &&
        rule.ends_with(R"(\s+$[一-龥ࠀ-一가-퟿]+<digits>)"))
        return "deepseek-llm";
    throw bad_input(
        "{} cuts text by a rule that inspan does not know ({:.120}); use a GGUF file of this model",
        tokenizer.origin(), rule);
}

bool adds_space_prefix(const Fields& tokenizer) {
    for (const Fields& step : steps_of(tokenizer, "normalizer", "normalizers")) {
        if (step.text("type") == "Prepend") return true;
    }
    return std::ranges::any_of(steps_of(tokenizer, "pre_tokenizer", "pretokenizers"), [](const Fields& step) {
        return step.text("type") == "Metaspace" && step.text("prepend_scheme", "always") != "never";
    });
}

// Gemma only replaces spaces, where SentencePiece also puts one before the text.
std::string model_of(const Fields& tokenizer) {
    if (!tokenizer.object("model").flag("byte_fallback", false)) return "gpt2";
    const bool only_replaces = tokenizer.object("normalizer").text("type", "") == "Replace";
    return only_replaces && !adds_space_prefix(tokenizer) ? "gemma4" : "llama";
}

bool opens_with_special_token(const Fields& tokenizer) {
    return std::ranges::any_of(steps_of(tokenizer, "post_processor", "processors"), [](const Fields& step) {
        const Json& single = step.list("single");
        return !single.empty() && single.front().contains("SpecialToken");
    });
}

TokenIds read_tokens(const Fields& tokenizer, Vocabulary& vocabulary) {
    TokenIds ids;
    const auto place = [&](const std::string& text, const Json& id, TokenKind kind) {
        if (!id.is_number_unsigned() || id >= vocabulary.tokens.size()) {
            throw bad_input("{}: the token '{:.60}' has the id {:.20}, but the model has {} tokens",
                            tokenizer.origin(), text, dump_json(id), vocabulary.tokens.size());
        }
        const auto index = id.get<int64_t>();
        ids[text] = index;
        vocabulary.tokens[index] = text;
        vocabulary.kinds[index] = kind;
    };
    const Fields model = tokenizer.object("model");
    if (!model.value("vocab").is_object())
        throw bad_input("{}: 'vocab' must map tokens to ids", model.origin());
    for (const auto& [text, id] : model.value("vocab").items()) {
        const bool is_byte = vocabulary.model != "gpt2" && text.size() == 6 && text.starts_with("<0x");
        place(text, id, is_byte ? TokenKind::byte : TokenKind::normal);
    }
    for (const Json& entry : tokenizer.list("added_tokens")) {
        const Fields added(entry, tokenizer.origin());
        const std::string text = added.text("content");
        const bool is_special = added.flag("special", false);
        // Gemma 3's text models keep the token for an image, but have no embedding for it.
        if (is_special && added.integer("id") >= std::ssize(vocabulary.tokens)) continue;
        // libllama turns ▁ back into a space only in normal tokens, and Gemma adds its runs of spaces.
        const bool is_spaces = vocabulary.model == "gemma4" && text.starts_with("▁");
        place(text, added.value("id"),
              is_special  ? TokenKind::control
              : is_spaces ? TokenKind::normal
                          : TokenKind::user_defined);
    }
    return ids;
}

// Each merge as "left right". Newer files store the pair as a list.
std::vector<std::string> read_merges(const Fields& model) {
    std::vector<std::string> merges;
    for (const Json& merge : model.list("merges")) {
        if (merge.is_string()) {
            merges.push_back(merge);
        } else if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
            merges.push_back(merge[0].get<std::string>() + " " + merge[1].get<std::string>());
        } else {
            throw bad_input("{}: a merge must be a pair of tokens, not {:.60}", model.origin(),
                            dump_json(merge));
        }
    }
    return merges;
}

// SentencePiece joins the pair whose result scores highest, so earlier merges get higher scores.
std::vector<float> scores_from_merges(const std::vector<std::string>& merges, const TokenIds& ids,
                                      size_t size) {
    std::vector<float> scores(size, -1e9F);
    for (size_t rank = 0; rank < merges.size(); ++rank) {
        std::string joined = merges[rank];
        std::erase(joined, ' ');
        if (const auto found = ids.find(joined); found != ids.end()) {
            scores[found->second] = std::max(scores[found->second], -static_cast<float>(rank));
        }
    }
    return scores;
}

std::map<std::string, int64_t> read_special_ids(const Path& folder, const Fields& settings,
                                                const TokenIds& ids, int64_t size) {
    std::map<std::string, std::vector<int64_t>> found;
    const auto add = [&](const std::string& kind, const Json& id) {
        if (!id.is_number_unsigned() || id >= size || std::ranges::count(found[kind], id.get<int64_t>()) > 0)
            return;
        found[kind].push_back(id);
    };
    const Json generation = read_if_present(folder / "generation_config.json");
    const Json config_json = read_if_present(folder / "config.json");
    const Fields config(config_json, "config.json");
    for (const std::string kind : {"bos", "eos"}) {
        const std::string key = kind + "_token";
        const std::string text =
            settings.value(key).is_object() ? settings.object(key).text("content") : settings.text(key, "");
        if (ids.contains(text)) add(kind, static_cast<uint64_t>(ids.at(text)));
        // As in transformers, the first that has any overrides the others, which may be stale.
        for (const Fields& fields :
             {Fields(generation, "generation_config.json"), config, config.object("text_config")}) {
            // Iterating over a single number yields that number.
            for (const Json& id : fields.value(key + "_id")) add(kind, id);
            if (fields.has(key + "_id")) break;
        }
    }
    std::map<std::string, int64_t> special;
    if (!found["bos"].empty()) special["bos"] = found["bos"].front();
    constexpr std::array endings{"eos", "eot", "eom"};
    for (size_t i = 0; i < std::min(endings.size(), found["eos"].size()); ++i)
        special[endings[i]] = found["eos"][i];
    return special;
}

std::string listed_template(const Fields& settings, std::string_view name) {
    if (!settings.value("chat_template").is_array()) return "";
    for (const Json& entry : settings.list("chat_template")) {
        const Fields named(entry, settings.origin());
        if (named.text("name") == name) return named.text("template");
    }
    return "";
}

std::string read_tool_template(const Path& folder, const Fields& settings) {
    const Path path = folder / tool_template_file;
    return std::filesystem::exists(path) ? read_text(File::open(path).path(), mebibyte)
                                         : listed_template(settings, "tool_use");
}

std::string read_chat_template(const Path& folder, const Fields& settings) {
    if (const Path path = folder / "chat_template.jinja"; std::filesystem::exists(path))
        return read_text(File::open(path).path(), mebibyte);
    if (const Path path = folder / "chat_template.json"; !settings.has("chat_template"))
        return Fields(read_if_present(path), path.string()).text("chat_template", "");
    if (!settings.value("chat_template").is_array()) return settings.text("chat_template", "");
    return listed_template(settings, "default");
}

Vocabulary unused_tokens(int64_t size) {
    Vocabulary vocabulary;
    for (int64_t id = 0; id < size; ++id) vocabulary.tokens.push_back(fmt::format("[PAD{}]", id));
    vocabulary.kinds.assign(size, TokenKind::unused);
    return vocabulary;
}

}  // namespace

void check_tokens(std::span<const std::string> tokens, std::string_view origin) {
    constexpr size_t most_token_bytes = 16 * kibibyte;
    TokenIds ids(tokens.size());
    for (int64_t id = 0; id < std::ssize(tokens); ++id) {
        if (tokens[id].size() > most_token_bytes)
            throw bad_input("{}: token {} is longer than the limit of 16 KiB", origin, id);
        // As libllama sees it: up to a zero byte, and with a name of its own if that leaves nothing.
        const std::string text = tokens[id].substr(0, tokens[id].find('\0'));
        const auto [known, is_new] = ids.emplace(text.empty() ? fmt::format("[EMPTY_{}]", id) : text, id);
        if (!is_new)
            throw bad_input("{}: tokens {} and {} are both '{:.60}'", origin, known->second, id, text);
    }
}

Vocabulary import_vocabulary(const Path& folder, int64_t size) {
    const Path path = folder / "tokenizer.json";
    if (!std::filesystem::exists(path)) return {};
    const Json json = read_json(path, most_tokenizer_bytes);
    const Fields tokenizer(json, path.string());
    const Fields model = tokenizer.object("model");
    if (model.text("type", "BPE") != "BPE") {
        throw bad_input("{}: {} tokenizers are not supported, only BPE", path.string(), model.text("type"));
    }
    Vocabulary vocabulary = unused_tokens(size);
    vocabulary.model = model_of(tokenizer);
    const TokenIds ids = read_tokens(tokenizer, vocabulary);
    check_tokens(vocabulary.tokens, path.string());
    if (vocabulary.model == "llama") {
        vocabulary.scores = scores_from_merges(read_merges(model), ids, size);
        vocabulary.add_space_prefix = adds_space_prefix(tokenizer);
    } else {
        vocabulary.merges = read_merges(model);
        vocabulary.splitter = vocabulary.model == "gemma4" ? "gemma4" : splitter_of(tokenizer);
    }
    const Json settings_json = read_if_present(folder / "tokenizer_config.json");
    const Fields settings(settings_json, (folder / "tokenizer_config.json").string());
    vocabulary.special_ids = read_special_ids(folder, settings, ids, size);
    // Gemma is lost without its start token, though Gemma 4's files leave that to the chat template.
    vocabulary.add_bos =
        vocabulary.special_ids.contains("bos") &&
        (vocabulary.model == "gemma4" || settings.flag("add_bos_token", opens_with_special_token(tokenizer)));
    vocabulary.chat_template = read_chat_template(folder, settings);
    vocabulary.tool_template = read_tool_template(folder, settings);
    return vocabulary;
}

Vocabulary byte_vocabulary(int64_t size) {
    std::vector<std::pair<std::string, TokenKind>> tokens = {
        {"<unk>", TokenKind::unknown}, {"<s>", TokenKind::control}, {"</s>", TokenKind::control}};
    for (int byte = 0; byte < 256; ++byte)
        tokens.emplace_back(fmt::format("<0x{:02X}>", byte), TokenKind::byte);
    if (size < std::ssize(tokens)) return {};
    Vocabulary vocabulary{.model = "llama", .special_ids = {{"bos", 1}, {"eos", 2}}, .add_bos = true};
    for (int64_t id = 0; id < size; ++id) {
        const bool filler = id >= std::ssize(tokens);
        vocabulary.tokens.push_back(filler ? fmt::format("▁t{}", id) : tokens[id].first);
        vocabulary.kinds.push_back(filler ? TokenKind::normal : tokens[id].second);
    }
    vocabulary.scores.assign(size, 0);
    return vocabulary;
}

}  // namespace inspan
