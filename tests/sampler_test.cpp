// Sampling against libllama's filters, JSON mode against a real parser, and steps as bytes.
#include <llama-cpp.h>

#include "engine/worker/step.h"
#include "support/models.h"

namespace inspan::test {
namespace {

const Pieces no_pieces;

Token choose(const Sampling& sampling, const std::vector<Token>& answer, std::span<const float> logits) {
    return Sampler(sampling, answer, std::ssize(answer), no_pieces).next().choose(logits, no_pieces).token;
}

std::vector<float> random_logits(int64_t count, uint64_t seed) {
    std::vector<float> logits;
    for (const Token value : random_tokens(count, 3000, seed)) logits.push_back(float(value) / 500 - 2);
    return logits;
}

std::vector<double> libllama_probabilities(const Sampling& sampling, const std::vector<Token>& answer,
                                           std::span<const float> logits) {
    const llama_sampler_ptr chain(llama_sampler_chain_init({.no_perf = true}));
    for (llama_sampler* step :
         {llama_sampler_init_penalties(64, sampling.repeat_penalty, sampling.frequency_penalty,
                                       sampling.presence_penalty),
          llama_sampler_init_top_k(sampling.top_k), llama_sampler_init_temp(sampling.temperature),
          llama_sampler_init_top_p(sampling.top_p, 1), llama_sampler_init_min_p(sampling.min_p, 1),
          llama_sampler_init_dist(1)})
        llama_sampler_chain_add(chain.get(), step);
    for (const Token token : answer) llama_sampler_accept(chain.get(), token);
    std::vector<llama_token_data> data(logits.size());
    for (Token token = 0; token < std::ssize(logits); ++token) data[token] = {token, logits[token], 0};
    llama_token_data_array array{data.data(), data.size(), -1, false};
    llama_sampler_apply(chain.get(), &array);
    std::vector<double> probabilities(logits.size());
    for (const llama_token_data& entry : std::span(array.data, array.size)) probabilities[entry.id] = entry.p;
    return probabilities;
}

TEST(Sampler, DrawsWithTheProbabilitiesThatLibllamaGives) {
    const std::vector<Sampling> settings{{1, 0, 1, 0},        {1.5F, 5, 1, 0},         {2, 0, 0.6F, 0},
                                         {2, 0, 1, 0.3F},     {3, 9, 0.8F, 0.4F},      {1, 0, 1, 0, 1.5F},
                                         {1, 4, 1, 0, 1, -1}, {1, 0, 1, 0, 1, 0.5F, 1}};
    constexpr int draws = 4000;
    for (size_t index = 0; index < settings.size(); ++index) {
        Sampling sampling = settings[index];
        const std::vector<float> logits = random_logits(12, index);
        const std::vector<Token> answer = random_tokens(8, 12, index + 100);
        const std::vector<double> expected = libllama_probabilities(sampling, answer, logits);
        std::vector<double> shares(logits.size());
        for (; sampling.seed < draws; ++sampling.seed) {
            const Token token = choose(sampling, answer, logits);
            ASSERT_GT(expected[token], 0) << index;
            shares[token] += 1.0 / draws;
        }
        EXPECT_THAT(shares, testing::Pointwise(testing::DoubleNear(0.03), expected)) << index;
    }
}

TEST(Sampler, ReportsTheModelsOwnLogprobsWhateverTheBias) {
    const std::vector<float> logits{std::log(0.1F) + 5, std::log(0.6F) + 5, std::log(0.3F) + 5};
    const Choice choice =
        Sampler({.bias = {{0, 100}}, .logprobs = 2}, {}, 0, no_pieces).next().choose(logits, no_pieces);
    EXPECT_EQ(choice.token, 0);
    ASSERT_EQ(choice.logprobs.size(), 3);
    for (Token token = 0; token < 3; ++token) {
        EXPECT_EQ(choice.logprobs[token].token, token);
        EXPECT_NEAR(choice.logprobs[token].logit, logits[token] - 5, 1e-5);
    }
}

TEST(Sampler, ShortlistsFromTwoRanksGiveTheSameTokenAsAllLogits) {
    for (uint64_t seed = 0; seed < 300; ++seed) {
        const std::vector<float> logits = random_logits(500, seed);
        const Sampling sampling{.temperature = seed % 3 == 0 ? 0.0F : 1.0F,
                                .top_k = seed % 5 < 2 ? 0 : 200,
                                .top_p = seed % 5 < 3 ? 1 : 0.5F,
                                .min_p = 0,
                                .presence_penalty = float(seed % 4) - 1,
                                .seed = seed};
        const std::vector<Token> answer = random_tokens(80, 500, seed + 1000);
        const Draw draw = Sampler(sampling, answer, 80, no_pieces).next();
        std::vector<TokenLogit> best = draw.shortlist(std::span(logits).first(123), 0, no_pieces);
        std::ranges::copy(draw.shortlist(std::span(logits).subspan(123), 123, no_pieces),
                          std::back_inserter(best));
        ASSERT_EQ(draw.choose(best), choose(sampling, answer, logits));
    }
}

Pieces json_pieces() {
    Pieces pieces{"",        "true", "null",     "\":", "\",\"", "\\ud83d",
                  "\\ude00", "\\u",  "</think>", "é",   "1e",    "\"}"};
    for (const char byte : std::string_view("{}[]\",:\\ \n-+.019aedflsu\xE0\xA0\xED\xF4\x8F\xFF\x01"))
        pieces.emplace_back(1, byte);
    return pieces;
}

// Numbers too large for a double are still JSON.
bool is_json_object(const std::string& text) {
    const std::string error = error_of([&] { parse_json(text, ""); });
    return text.find_first_not_of(" \n") == text.find('{') &&
           (error.empty() || error.find("number overflow") != std::string::npos);
}

TEST(JsonMode, EveryAnswerParsesAndCanBeResumedAnywhere) {
    const Pieces pieces = json_pieces();
    int completed = 0;
    for (uint64_t seed = 0; seed < 300; ++seed) {
        const Sampling sampling{.temperature = 3,
                                .seed = seed,
                                .format = seed % 2 == 0 ? Format::json : Format::json_after_reasoning};
        Sampler sampler(sampling, {}, 0, pieces);
        std::vector<Token> answer;
        std::string text;
        while (!sampler.is_complete() && answer.size() < 150) {
            const std::vector<float> logits = random_logits(std::ssize(pieces), seed * 1000 + answer.size());
            const Token token = sampler.next().choose(logits, pieces).token;
            ASSERT_EQ(
                Sampler(sampling, answer, std::ssize(answer), pieces).next().choose(logits, pieces).token,
                token);
            sampler.accept(token);
            answer.push_back(token);
            text += pieces[token];
        }
        if (!sampler.is_complete()) continue;
        ++completed;
        if (seed % 2 == 1) text.erase(0, text.find(reasoning_end) + reasoning_end.size());
        ASSERT_TRUE(is_json_object(text)) << text;
    }
    EXPECT_GT(completed, 150);
}

TEST(JsonMode, AgreesWithAParserOnDamagedDocuments) {
    const std::string document =
        R"({"a": [1, -0.5e+1, 0, 10E-2, true, false, null, {}, [], [[]]], "é😀\n": {"b": "\ud83d\ude00\u00e9"}})";
    const Pieces pieces = json_pieces();
    for (size_t at = 0; at < document.size(); ++at) {
        for (size_t i = 0; i < 2 * pieces.size(); ++i) {
            const std::string text = std::string(document).replace(at, i % 2, pieces[i / 2]);
            JsonPrefix prefix;
            ASSERT_EQ(prefix.add(text) && prefix.is_complete(), is_json_object(text)) << text;
        }
    }
}

TEST(Step, SurvivesItsBytesAndNoticesWhenTheyAreCut) {
    const auto pieces = std::make_shared<const Pieces>(json_pieces());
    const Sampler sampler({.bias = {{3, 2}}, .format = Format::json, .logprobs = 1}, {}, 0, *pieces);
    const std::vector<std::byte> bytes = to_bytes(
        Step{{{4, 5}, {{7, 256, 3, 2, true, 1, 2, 3}}, {{0, 256, 512}}, {{6, 1}}}, {sampler.next()}, pieces});
    const Step step = step_from_bytes(bytes);
    EXPECT_THAT(step.batch.tokens, testing::ElementsAre(4, 5));
    EXPECT_THAT(step.batch.runs.at(0), testing::FieldsAre(7, 256, 3, 2, true, 1, 2, 3));
    EXPECT_THAT(step.batch.ring_copies.at(0), testing::FieldsAre(6, 1));
    EXPECT_EQ(step.batch.copies.at(0).cells, 512);
    EXPECT_EQ(*step.pieces, *pieces);
    const std::vector<float> logits = random_logits(std::ssize(*pieces), 1);
    const Choice choice =
        result_from_bytes(to_bytes(StepResult{{step.draws.at(0).choose(logits, *pieces)}})).choices.at(0);
    EXPECT_EQ(choice.token, sampler.next().choose(logits, *pieces).token);
    EXPECT_EQ(choice.logprobs.size(), 2);
    for (size_t size = 0; size < bytes.size(); ++size)
        EXPECT_THAT(error_of([&] { step_from_bytes(std::span(bytes).first(size)); }), HasSubstr("damaged"));
}

}  // namespace
}  // namespace inspan::test
