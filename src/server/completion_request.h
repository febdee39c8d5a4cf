// What the engine is asked for one request of a client, and how its answers are to be read.
#pragma once

#include "chat/answer/answer_parser.h"
#include "engine/requests.h"
#include "server/chat_request.h"
#include "server/prompter.h"

namespace inspan {

struct TextPrompt {
    std::vector<Token> tokens;
    std::string text;  // for its echo
};

// A request to continue prompts as they are, with no template.
struct TextRequest : Decoding {
    std::vector<TextPrompt> prompts;
    AnswerRules rules;    // with no tools
    bool echoes = false;  // with logprobs, those of the prompts too
};

// Each list has one item for each choice. Those of a prompt are adjacent.
struct CompletionRequest {
    std::vector<Request> requests;
    std::vector<AnswerParser> parsers;
    int64_t copies = 1;    // choices for each prompt
    const Pieces* pieces;  // the prompter's, in which the answers are spelt
};

// Throws if the prompt does not fit, with the code context_length_exceeded, or if a schema is at fault.
CompletionRequest prepare_chat(const ChatRequest& chat, const Prompter& prompter,
                               const std::string& field = "messages");
CompletionRequest prepare_text(const TextRequest& text, const Prompter& prompter);

}  // namespace inspan
