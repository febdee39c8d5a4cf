// Turns a conversation into a prompt with the model's own chat template.
#pragma once

#include "chat/answer/answer_syntax.h"
#include "chat/jinja/parser.h"
#include "chat/template_traits.h"
#include "text/tokenizer.h"

namespace inspan {

// Any thread may use it.
class ChatTemplate {
public:
    // The last two are the spellings of the model's start and end tokens.
    ChatTemplate(std::string_view source, std::string start_text, std::string end_text);

    // Ends with the opening of the assistant's turn, and holds the start token if the model wants one. What
    // the template would drop or refuse is first put in a form that it takes.
    MarkedText render(const Conversation& conversation) const;
    // The same with no such repair, as transformers renders it.
    MarkedText render_as_given(const Conversation& conversation) const;

    const AnswerSyntax& syntax() const { return syntax_; }

private:
    MarkedText run(const Conversation& conversation, const TemplateTraits& traits, double seconds) const;

    jinja::Node root_;
    std::string start_text_;
    std::string end_text_;
    AnswerSyntax syntax_;
    TemplateTraits traits_;
};

// What a token adds to an answer's text: its piece, or its spelling if it is one of the syntax's markers.
std::string answer_piece(const Tokenizer& tokenizer, const AnswerSyntax& syntax, Token token);

}  // namespace inspan
