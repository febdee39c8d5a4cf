#include "server/completion_request.h"

#include "grammar/gbnf_check.h"
#include "grammar/json_schema.h"

namespace inspan {
namespace {

Request shared_request(const Decoding& decoding, Constraint constraint, const Prompter& prompter) {
    if (!constraint.grammar.empty()) check_gbnf(constraint.grammar, "the grammar");
    Request request{.max_tokens = decoding.max_tokens,
                    .stop_tokens = decoding.stop_tokens,
                    .sampling = decoding.sampling};
    request.sampling.constraint = std::move(constraint);
    if (!decoding.ignores_end)
        std::ranges::copy(prompter.stop_tokens(), std::back_inserter(request.stop_tokens));
    return request;
}

void add_choices(Request request, int64_t context, const std::function<AnswerParser()>& parser,
                 CompletionRequest& completion) {
    request.max_tokens = std::min(request.max_tokens, context - std::ssize(request.prompt));
    for (int64_t copy = 0; copy < completion.copies; ++copy) {
        completion.requests.push_back(request);
        completion.parsers.push_back(parser());
        // Far apart, so that the second choice of one seed is not the first of the next.
        request.sampling.seed += uint64_t{1} << 48;
    }
}

Constraint text_constraint(const AnswerRules& rules) {
    if (!rules.schema) return {rules.grammar};
    Gbnf grammar;
    SchemaCompiler compiler(grammar, *rules.schema, "the schema", rules.strict_schema);
    return {grammar.finish(compiler.value(*rules.schema))};
}

}  // namespace

CompletionRequest prepare_chat(const ChatRequest& chat, const Prompter& prompter, const std::string& field) {
    AnswerRules rules = chat.rules;
    if (chat.conversation.continues_last) rules.continued = chat.conversation.messages.back().content;
    ChatPrompt prompt = prompter.prompt(chat.conversation, rules, field);
    const AnswerSyntax& syntax = prompter.syntax();
    Request request = shared_request(chat, syntax.constraint(prompt.text, rules), prompter);
    request.prompt = std::move(prompt.tokens);
    request.boundaries = std::move(prompt.boundaries);
    CompletionRequest completion{.copies = chat.choices, .pieces = &prompter.pieces()};
    add_choices(
        std::move(request), prompter.context(), [&] { return syntax.parser(prompt.text, rules); },
        completion);
    return completion;
}

CompletionRequest prepare_text(const TextRequest& text, const Prompter& prompter) {
    Request request = shared_request(text, text_constraint(text.rules), prompter);
    if (text.echoes) request.prompt_logprobs = text.sampling.logprobs;
    // A grammar is matched against the workers' pieces, so its answer must be spelt in those.
    const bool is_free = request.sampling.constraint.grammar.empty();
    CompletionRequest completion{.copies = text.choices,
                                 .pieces = is_free ? &prompter.text_pieces() : &prompter.pieces()};
    for (const TextPrompt& prompt : text.prompts) {
        request.prompt = prompt.tokens;
        add_choices(request, prompter.context(), [&] { return AnswerParser(text.rules.stops); }, completion);
    }
    return completion;
}

}  // namespace inspan
