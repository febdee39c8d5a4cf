// A chat's boundaries against the prompts that really follow it.
#include "formats/gguf_writer.h"
#include "server/api/completion_request.h"
#include "support/models.h"

namespace inspan::test {
namespace {

const std::string plain =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '' }}";

// The prompt opens the reasoning, which the next one leaves out.
const std::string reasoning =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n<think>Let me consider this at some length.";

// The system prompt moves with the last question.
const std::string moving =
    "{% for m in messages[1:] %}[{{ m.role }}] {{ messages[0].content if loop.last }}{{ m.content }}\n"
    "{% endfor %}[assistant]";

class Boundaries : public testing::Test {
protected:
    Boundaries() {
        const ModelSpec spec = family_spec("qwen3_5", "F16", {{"vocab_size", 330}});
        write_gguf(folder_ / "model.gguf", spec,
                   import_vocabulary(REFERENCE_FOLDER "/qwen2", spec.vocabulary),
                   [](TensorId, Range, std::byte*) {});
    }

    // As the worker gets it. The first text is the system prompt, and user and assistant then take turns.
    Request request_for(const std::string& source, const std::vector<std::string>& texts) const {
        Json messages = Json::array();
        for (size_t i = 0; i < texts.size(); ++i) {
            const char* role = i == 0 ? "system" : i % 2 == 1 ? "user" : "assistant";
            messages.push_back({{"role", role}, {"content", texts[i]}});
        }
        const Prompter prompter(ModelFile(folder_ / "model.gguf"), source, 4096);
        return Json(read_completion_request(Api::chat, {{"messages", messages}}, prompter).requests.at(0));
    }

    const Folder folder_;
};

auto is_just_before_the_parting_of(const Request& first, const Request& second) {
    const int64_t common = common_start(first.prompt, second.prompt);
    return testing::AllOf(testing::Le(common), testing::Ge(common - 8));
}

TEST_F(Boundaries, LieJustBeforeWhereAnotherChatAndTheNextTurnPart) {
    const std::string long_text = "Réponds 😀 " + std::string(300, 'z');
    for (const std::string& source : {plain, reasoning}) {
        for (std::vector<std::string> texts : {std::vector<std::string>{long_text, "Why?"},
                                               {"Be brief.", "Why?", "So.</think>Because.", long_text}}) {
            const Request chat = request_for(source, texts);
            const Request other = request_for(source, {texts[0], "Hello"});
            texts.insert(texts.end(), {"Hm.</think>No idea.", "Try again."});
            EXPECT_THAT(chat.boundaries, testing::ElementsAre(is_just_before_the_parting_of(chat, other),
                                                              is_just_before_the_parting_of(
                                                                  chat, request_for(source, texts))));
        }
    }
}

TEST_F(Boundaries, StopBeforeASystemPromptThatMoves) {
    std::vector<std::string> texts{"Be brief, whatever they ask.", "Why is that so?", "Because.",
                                   "And then?"};
    const Request chat = request_for(moving, texts);
    texts.insert(texts.end(), {"Nothing.", "Really?"});
    ASSERT_FALSE(chat.boundaries.empty());
    EXPECT_THAT(chat.boundaries.back(), is_just_before_the_parting_of(chat, request_for(moving, texts)));
}

TEST_F(Boundaries, AreLeftOutWhereTheTemplateRefusesTheOtherChat) {
    const std::string source = "{% if messages | length > 2 %}{{ raise_exception('no') }}{% endif %}" + plain;
    const Request chat = request_for(source, {"Be brief.", "Why?"});
    const Request other = request_for(source, {"Be brief.", "Hello"});
    EXPECT_THAT(chat.boundaries, testing::ElementsAre(is_just_before_the_parting_of(chat, other)));
}

}  // namespace
}  // namespace inspan::test
