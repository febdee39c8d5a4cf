// Imported tokenizers against the ids that Hugging Face's library gave (reference/record_tokenizers.py).
#include "text/tokenizer.h"

#include "base/strings.h"
#include "formats/gguf_writer.h"
#include "support/models.h"

namespace inspan::test {
namespace {

const Path tokenizers = environment("INSPAN_TOKENIZERS", REFERENCE_FOLDER "/tokenizers");

// Published GGUF files of Gemma 3 hold SentencePiece's scores, and its runs of spaces as spaces.
void make_sentencepiece(Vocabulary& vocabulary) {
    vocabulary.model = "llama";
    for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
        vocabulary.scores.push_back(-static_cast<float>(id));
        std::string& token = vocabulary.tokens[id];
        if (token != "▁▁" && token != "▁▁▁▁") continue;
        token.assign(token.size() / 3, ' ');
        vocabulary.kinds[id] = TokenKind::user_defined;
    }
}

// `published` is the name that llama.cpp's converter gives its rule; without it, the import's stands.
Tokenizer imported_tokenizer(const Path& source, const std::string& published = "") {
    const Folder folder;
    const int64_t size = read_json(source / "expected.json")["size"];
    Vocabulary vocabulary = import_vocabulary(source, size);
    if (!published.empty()) vocabulary.splitter = published;
    if (published == "spm") make_sentencepiece(vocabulary);
    write_gguf(folder / "model.gguf", awkward_spec("llama", "Q4_0", {{"vocab_size", size}}), vocabulary,
               [](TensorId, Range, std::byte*) {});
    return Tokenizer(ModelFile(folder / "model.gguf"));
}

void expect_as_recorded(const Tokenizer& tokenizer, const Json& expected) {
    for (const auto& [text, ids] : expected["ids"].items()) {
        EXPECT_EQ(Json(tokenizer.encode(text, false)), ids) << text;
        std::string decoded;
        for (const Token token : ids) decoded += tokenizer.piece(token);
        EXPECT_EQ(decoded, text);
    }
    if (!expected.contains("stops")) return;
    const auto spellings = [&](const std::vector<Token>& tokens) {
        std::vector<std::string> all;
        all.reserve(tokens.size());
        for (const Token token : tokens) all.push_back(tokenizer.spelling(token));
        return all;
    };
    EXPECT_THAT(spellings(tokenizer.stop_tokens()),
                testing::UnorderedElementsAreArray(expected["stops"].get<std::vector<std::string>>()));
    std::vector<std::string> opening{expected["hidden"]};
    const std::vector<Token> tokens = tokenizer.encode(opening[0], true);
    if (!expected["start"].is_null()) opening.insert(opening.begin(), expected["start"]);
    ASSERT_EQ(spellings(tokens), opening);
    EXPECT_EQ(tokenizer.piece(tokens.back()), "");
    EXPECT_EQ(tokenizer.start_text(), opening.size() > 1 ? opening[0] : "");
}

class FamilyTokenizer : public testing::TestWithParam<std::string> {};

TEST_P(FamilyTokenizer, EncodesDecodesAndStopsAsItsMakersDoes) {
    const Path source = tokenizers / GetParam();
    const Json expected = read_json(source / "expected.json");
    expect_as_recorded(imported_tokenizer(source), expected);
    if (!expected.contains("published")) return;
    SCOPED_TRACE("as a published GGUF file has it");
    expect_as_recorded(imported_tokenizer(source, expected["published"]), expected);
}

INSTANTIATE_TEST_SUITE_P(Tokenizer, FamilyTokenizer, testing::ValuesIn(names_in(tokenizers)),
                         [](const auto& each) { return each.param; });

// Gemma's rule takes a whole line as one word.
TEST(Tokenizer, TakesAVeryLongLine) {
    std::string line;
    while (line.size() < 400'000) line += "é ";
    const Tokenizer tokenizer = imported_tokenizer(REFERENCE_FOLDER "/tokenizers/gemma4");
    std::string decoded;
    for (const Token token : tokenizer.encode(line, false)) decoded += tokenizer.piece(token);
    EXPECT_TRUE(decoded == line);
}

TEST(Tokenizer, OurOwnEncoderKeepsBytesThatAreNotUtf8AndTakesAnyWord) {
    const Tokenizer tokenizer = imported_tokenizer(REFERENCE_FOLDER "/tokenizers/gpt_oss");
    for (const std::string& text : {std::string("a\xFF \x80\0z \xE2\x82", 9), std::string(200'000, ' ')}) {
        std::string decoded;
        for (const Token token : tokenizer.encode(text, false)) decoded += tokenizer.piece(token);
        EXPECT_TRUE(decoded == text);
    }
}

}  // namespace
}  // namespace inspan::test
