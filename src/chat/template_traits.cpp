#include "chat/template_traits.h"

#include "base/error.h"

namespace inspan {
namespace {

// Every text in a trial is a word that no template has, and that comes once.
class Prober {
public:
    explicit Prober(const TrialRender& render) : render_(render) {}

    TemplateTraits run() && {
        traits_.tools_always_listed = text_of({question_}).empty();
        // A template that fails at this needs variables, or is not for chats, and trials say nothing of it.
        if (!shows({question_, answer_, next_question_})) return {};
        probe_roles();
        probe_tools();
        probe_calls();
        return traits_;
    }

private:
    using Messages = std::vector<ChatMessage>;

    std::string text_of(const Messages& messages) const {
        try {
            return render_({messages, tools_}, traits_);
        } catch (const Error&) {
            return "";
        }
    }

    bool shows(const Messages& messages, std::string_view word) const {
        return text_of(messages).find(word) != std::string::npos;
    }

    // Whether every content comes, and in order.
    bool shows(const Messages& messages) const {
        const std::string text = text_of(messages);
        size_t at = 0;
        for (const ChatMessage& message : messages) at = text.find(message.content, at);
        return at != std::string::npos;
    }

    void probe_roles() {
        const ChatMessage other_system{"system", "Qreminder"};
        traits_.system = shows({system_, question_});
        traits_.several_systems = shows({system_, other_system, question_});
        const std::string plain = text_of({question_});
        const size_t tail =
            std::min<size_t>(8, plain.size() - plain.rfind(question_.content) - question_.content.size());
        traits_.late_system = shows({question_, answer_, other_system, next_question_}) &&
                              shows({system_, question_, other_system}) &&
                              text_of({question_, other_system})
                                  .ends_with(plain.substr(plain.size() - std::min(tail, plain.size())));
        traits_.any_order =
            shows({question_, next_question_, answer_, {"assistant", "Qmore"}, {"user", "Qlast"}});
    }

    void probe_tools() {
        tools_ = {{"qtool"}};
        traits_.bare_tools = shows({question_}, "qtool");
        const OrderedJson key{{"type", "string"}, {"description", "Qmeaning"}};
        tools_ = {{"qtool",
                   "Qpurpose",
                   {{"type", "object"}, {"properties", {{"qkey", key}}}, {"required", {"qkey"}}}}};
        if (!shows({question_}, "Qpurpose")) tools_.clear();
        traits_.tools = !tools_.empty();
    }

    bool find_form_of_calls() {
        for (const int form : {0, 1, 2, 3, 4, 5, 6, 7}) {
            traits_.arguments_as_text = (form & 1) != 0;
            traits_.null_content = (form & 2) != 0;
            traits_.short_ids = (form & 4) != 0;
            // A template that wants text, and prints a mapping, gives Python's quotes.
            const Messages messages{question_, calling_, result_};
            if (shows(messages, "Qvalue") && !shows(messages, "{'qkey': 'Qvalue'")) return true;
        }
        return traits_.arguments_as_text = traits_.null_content = traits_.short_ids = false;
    }

    // Not if it fails without the name, or leaves a blank for it.
    bool takes_unnamed_results() {
        traits_.unnamed_results = true;
        ChatMessage named = result_;
        named.name = "Qname";
        std::string blanked = text_of({question_, calling_, named});
        const size_t at = blanked.find(named.name);
        const std::string unnamed = text_of({question_, calling_, result_});
        return at == std::string::npos ||
               (!unnamed.empty() && unnamed != blanked.erase(at, named.name.size()));
    }

    void probe_calls() {
        traits_.unnamed_results = false;
        traits_.calls = find_form_of_calls();
        traits_.results = shows({question_, calling_, result_}, result_.content);
        traits_.system_after_result = shows({system_, question_, calling_, result_}, system_.content);

        traits_.lone_results = shows({question_, result_}, result_.content);
        traits_.unnamed_results = takes_unnamed_results();

        ChatMessage fuller = calling_;
        fuller.content = answer_.content;
        traits_.calls_with_content = shows({question_, fuller, result_}, "Qvalue");
        fuller.reasoning = "Qthought";
        traits_.calls_with_content_and_reasoning = shows({question_, fuller, result_}, "Qvalue");

        ChatMessage twice = calling_;
        twice.calls.push_back({"call_second", "qtool", R"({"qkey": "Qsecond"})"});
        const ChatMessage second_result{.role = "tool", .content = "Qagain", .call_id = "call_second"};
        traits_.several_calls = shows({question_, twice, result_, second_result}, "Qsecond");
    }

    const TrialRender& render_;
    TemplateTraits traits_;
    std::vector<Tool> tools_;

    const ChatMessage system_{"system", "Qrules"};
    const ChatMessage question_{"user", "Qquestion"};
    const ChatMessage answer_{"assistant", "Qanswer"};
    const ChatMessage next_question_{"user", "Qnext"};
    const ChatMessage calling_{.role = "assistant",
                               .calls = {{"call_first", "qtool", R"({"qkey": "Qvalue"})"}}};
    const ChatMessage result_{.role = "tool", .content = "Qresult", .call_id = "call_first"};
};

}  // namespace

TemplateTraits probe_template(const TrialRender& render) {
    return Prober(render).run();
}

}  // namespace inspan
