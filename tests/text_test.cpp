// Streamed text, and templates against what transformers renders.
#include "chat/chat.h"
#include "chat/jinja/interpreter.h"
#include "formats/gguf_writer.h"
#include "support/models.h"
#include "text/answer_text.h"
#include "text/lookup.h"
#include "text/tokenizer.h"

namespace inspan::test {
namespace {

TEST(TextStream, NeverSplitsACharacter) {
    TextStream stream;
    std::vector<std::string> released;
    for (const char byte : std::string("aé€😀")) released.push_back(stream.add({&byte, 1}));
    EXPECT_THAT(released, testing::ElementsAre("a", "", "é", "", "", "€", "", "", "", "😀"));
}

TEST(Tokenizer, TakesAVeryLongWordOrRefusesIt) {
    const Folder folder;
    const ModelSpec spec = awkward_spec("llama", "F16");
    Vocabulary vocabulary = import_vocabulary(REFERENCE_FOLDER "/qwen2", spec.vocabulary);
    vocabulary.splitter = "deepseek-v3";
    write_gguf(folder / "model.gguf", spec, vocabulary, [](TensorId, Range, std::byte*) {});
    const Tokenizer tokenizer{ModelFile(folder / "model.gguf")};
    for (const char letter : {'q', '\t', '='})
        EXPECT_EQ(tokenizer.encode(std::string(130000, letter), false).size(), 130000);
    EXPECT_THAT(error_of([&] { tokenizer.encode(std::string(140000, 'q'), false); }),
                HasSubstr("limit of 128"));
}

TEST(Lookup, ContinuesTheLongestEarlierCopy) {
    using Tokens = std::vector<Token>;
    EXPECT_EQ(look_up(Tokens{1, 2, 3, 4, 5, 6, 7, 2, 3, 9, 1, 2, 3}, 4), (Tokens{4, 5, 6}));
    EXPECT_EQ(look_up(Tokens{1, 2, 1, 2, 1, 2}, 3), (Tokens{1, 2, 1}));
    EXPECT_EQ(look_up(Tokens{1, 2, 3, 2}, 4), Tokens());
    EXPECT_EQ(look_up(Tokens{1}, 4), Tokens());
}

using Texts = std::pair<std::string, std::string>;

Texts read_answer(Reasoning reasoning, const std::vector<std::string>& stops,
                  const std::vector<std::string>& pieces) {
    AnswerText answer(reasoning, stops);
    Texts texts;
    for (size_t i = 0; i < pieces.size(); ++i) {
        const AnswerText::Part part = answer.add(pieces[i], i + 1 == pieces.size());
        // A part that split a character would not survive this.
        texts.first += Json::parse(dump_json(part.reasoning));
        texts.second += Json::parse(dump_json(part.content));
    }
    return texts;
}

TEST(AnswerText, SeparatesReasoningAndCutsAtStopStrings) {
    EXPECT_EQ(read_answer(Reasoning::possible, {}, {"\n<think>\na b\n</think>\n\nc "}), Texts("a b", "c "));
    EXPECT_EQ(read_answer(Reasoning::opened, {"b"}, {"a b</think>abc"}), Texts("a b", "a"));
    EXPECT_EQ(read_answer(Reasoning::opened, {}, {"<think>a </thi"}), Texts("a </thi", ""));
    EXPECT_EQ(read_answer(Reasoning::possible, {}, {" a <think>b</think>"}),
              Texts("", " a <think>b</think>"));
    EXPECT_EQ(read_answer(Reasoning::ignored, {"ab", ""}, {"<think>a"}), Texts("", "<think>a"));
    EXPECT_EQ(read_answer(Reasoning::ignored, {"abcd", "bc"}, {"abcd"}), Texts("", "a"));
}

TEST(AnswerText, KnowsTheReasoningOfMistralGemmaAndGptOss) {
    const auto read = [](const std::string& text, const std::vector<std::string>& stops = {}) {
        return read_answer(Reasoning::possible, stops, {text});
    };
    EXPECT_EQ(read("[THINK]a </think>[/THINK]b"), Texts("a </think>", "b"));
    EXPECT_EQ(read("[THIS] a"), Texts("", "[THIS] a"));
    EXPECT_EQ(read("<|channel>thought\na\n<channel|>b"), Texts("a", "b"));
    EXPECT_EQ(read("<|channel>thought\n<channel|>b"), Texts("", "b"));
    const std::string analysis = "<|channel|>analysis<|message|>a.<|end|><|start|>assistant";
    EXPECT_EQ(read(analysis + "<|channel|>final<|message|>b. c", {"."}), Texts("a.", "b"));
    EXPECT_EQ(read(analysis + analysis + "<|channel|>final <|constrain|>json<|message|>{}"),
              Texts("a.a.", "{}"));
    EXPECT_EQ(
        read("<|channel|>commentary<|message|>b <|end|><|start|>assistant" + analysis + "<|channel|>fin"),
        Texts("a.", "b "));
    EXPECT_EQ(read("<|channel|>commentary to=f<|message|>{}"), Texts("{}", ""));
    EXPECT_EQ(direct_answer_opening("<|end|><|start|>assistant"), "<|channel|>final<|message|>");
    EXPECT_EQ(direct_answer_opening("<|im_start|>assistant\n"), "");
}

TEST(AnswerText, MessagesAreTheSameHoweverTheirBytesAreDivided) {
    const std::vector<std::string> words{"<|end|>", "<|message|>", "analysis", "<|", " ", "b"};
    for (uint64_t seed = 0; seed < 2000; ++seed) {
        const std::vector<Token> draws = random_tokens(14, std::ssize(words), seed);
        const std::vector<std::string> stops{"b" + words[draws[0]], words[draws[1]] + words[draws[2]]};
        std::string text = "<|channel|>";
        for (const Token word : std::span(draws).subspan(3)) text += words[word];
        std::vector<std::string> bytes;
        for (const char byte : text) bytes.emplace_back(1, byte);
        const Texts whole = read_answer(Reasoning::possible, stops, {text});
        ASSERT_EQ(read_answer(Reasoning::possible, stops, bytes), whole) << text;
        ASSERT_THAT(whole.first + "/" + whole.second, Not(HasSubstr("<|end|>")));
    }
}

TEST(AnswerText, IsTheSameHoweverItsBytesAreDivided) {
    const std::vector<std::string> words{"<think>", "</think>", "<", "</th", "\n",
                                         " ",       "a",        "b", "€",    "\xE2"};
    for (uint64_t seed = 0; seed < 5000; ++seed) {
        const std::vector<Token> draws = random_tokens(12, std::ssize(words), seed);
        const std::vector<std::string> stops{words[draws[0] % 9] + words[draws[1] % 9], words[draws[2] % 9]};
        std::string text;
        for (const Token word : std::span(draws).subspan(3)) text += words[word];
        std::vector<std::string> pieces;
        for (size_t at = 0; at < text.size(); at += pieces.back().size())
            pieces.push_back(text.substr(at, 1 + at * seed % 3));
        const auto reasoning = static_cast<Reasoning>(seed % 3);
        const Texts whole = read_answer(reasoning, stops, {text});
        ASSERT_EQ(read_answer(reasoning, stops, pieces), whole) << text;
        for (const std::string& stop : stops) ASSERT_THAT(whole.second, Not(HasSubstr(stop)));
    }
}

TEST(ChatTemplate, RendersWhatTransformersDoes) {
    const char* other = std::getenv("INSPAN_TEMPLATE_CASES");
    const Json cases = read_json(other != nullptr ? other : REFERENCE_FOLDER "/templates.json");
    ASSERT_FALSE(cases.empty());
    for (const Json& each : cases) {
        for (const Json& chat : each["chats"]) {
            std::vector<ChatMessage> messages;
            for (const Json& message : chat["messages"]) {
                messages.push_back({message["role"], message["content"]});
                if (message.contains("reasoning_content"))
                    messages.back().extras.emplace_back("reasoning_content", message["reasoning_content"]);
            }
            std::string rendered;
            const std::string error = error_of([&] {
                rendered = ChatTemplate(each["template"].get<std::string>(), "<s>", "</s>")
                               .render(messages, chat["variables"]);
            });
            EXPECT_EQ(error.empty() ? Json(rendered) : Json(), chat["expected"])
                << each["name"] << ": " << error;
        }
    }
}

TEST(ChatTemplate, RepeatsTextAnyNumberOfTimes) {
    EXPECT_EQ(jinja::render(
                  jinja::parse("{{ 'ab' * 5 }}|{{ 'ab' * 1 }}|{{ 'ab' * -1 }}|{{ '' * 99999999999 }}"), {}),
              "ababababab|ab||");
}

TEST(ChatTemplate, HostileTemplatesAreStopped) {
    const auto failure_of = [](const std::string& source, double seconds = 60) {
        return error_of([&] { jinja::render(jinja::parse(source), {}, seconds); });
    };
    EXPECT_THAT(failure_of("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), HasSubstr("too deeply"));
    EXPECT_THAT(failure_of("{{ " + std::string(100000, '(') + " }}"), HasSubstr("nested deeper"));
    EXPECT_THAT(
        failure_of("{{ 1" + fmt::format("{}", fmt::join(std::vector<std::string>(100000, "+1"), "")) + " }}"),
        HasSubstr("nested deeper"));
    EXPECT_THAT(failure_of("{{ 'abcdefgh' * 99999999999 }}"), HasSubstr("beyond the limit"));
    EXPECT_THAT(
        failure_of(
            "{% set n = namespace(a=[]) %}{% for i in range(99) %}{% set n.a = [n.a, n.a] %}{% endfor %}"),
        HasSubstr("limit"));
    const std::string long_text = "{% set a = 'a' * 1000 * 20000 %}";
    EXPECT_THAT(failure_of(long_text + "{% macro f(b) %}{{ f(b ~ '') }}{% endmacro %}{{ f(a) }}"),
                HasSubstr("values together"));
    EXPECT_THAT(failure_of(long_text + "{% macro f() %}{{ a }}{{ f() }}{% endmacro %}{{ f() }}"),
                HasSubstr("values together"));
    const auto times = [](size_t count, const std::string& text) {
        return fmt::format("{}", fmt::join(std::vector(count, text), ""));
    };
    EXPECT_THAT(failure_of("{{ 'a' | map(" + times(100000, "'map',") + ") }}"),
                HasSubstr("too many arguments"));
    EXPECT_THAT(failure_of("{{ (1" + times(40, " / 0.000000001") + ") | int }}"), HasSubstr("too large"));
    // Each is one step, which a limit that is checked only between steps would miss.
    EXPECT_THAT(failure_of("{{ range(99999) | map('indent', 'a' * 1000 * 1000, true) }}"),
                HasSubstr("values together"));
    EXPECT_THAT(failure_of("{% set a = range(99999) %}{{ a | select('in', a) }}", 0.1),
                HasSubstr("longer than the limit"));
    // These would take days if searching were quadratic.
    EXPECT_EQ(failure_of("{% set a = 'a' * 1000 * 4000 %}{% set b = a ~ 'b' ~ a %}{% set c = a ~ a ~ a %}"
                         "{{ b in c }}{{ c.rsplit(b) | length }}"),
              "");
    EXPECT_THAT(failure_of("{% set n = namespace() %}{% set n.a = n %}"), HasSubstr("can be set"));
    EXPECT_THAT(
        failure_of("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", 0.1),
        HasSubstr("longer than the limit"));
    EXPECT_THAT(failure_of("\n\n{% if true %}"), HasSubstr("line 3: expected endif"));
}

}  // namespace
}  // namespace inspan::test
