// The tools of OpenAI's Responses API. Models know only functions in one flat list, so each is shown as one.
#pragma once

#include <map>

#include "chat/conversation.h"
#include "server/api/field.h"

namespace inspan {

class ResponsesTools {
public:
    enum class Kind {
        function,
        custom,  // takes free text, which the model writes as a function's one argument
        search,  // asks the client for more tools
    };
    // What the client calls a tool.
    struct Origin {
        Kind kind;
        std::string name;
        std::string space;
    };

    static constexpr const char* custom_argument = "input";
    static constexpr const char* search_name = "tool_search";

    // What the model calls the tool that has this "name" and "namespace".
    static std::string flat_name(const Field& reference);
    // Whether it is one of the server's tools that a model can do without. Others of those are refused.
    static bool is_left_out(const Field& tool);

    // Returns the flat names. With `may_repeat`, a tool that is known already is not added again.
    std::vector<std::string> add(const Field& list, bool may_repeat);

    // For the model. The origins stay.
    std::vector<Tool> take_functions() { return std::move(functions_); }
    Origin origin(const std::string& flat_name) const;

private:
    std::string add_one(const Field& tool, const std::string& space, std::string_view remark,
                        bool may_repeat);

    std::vector<Tool> functions_;
    std::map<std::string, Origin> origins_;
};

}  // namespace inspan
