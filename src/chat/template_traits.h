// What a chat template can show of a conversation, found by trying it.
#pragma once

#include <functional>

#include "chat/conversation.h"

namespace inspan {

// The defaults leave a conversation as it is.
struct TemplateTraits {
    // What it shows, where others drop it or fail.
    bool system = true;
    bool system_after_result = true;  // Mistral's moves with the last question, if the chat ends in one
    bool several_systems = true;
    bool late_system = true;  // in its place, and with the assistant's turn after it
    bool any_order = true;    // else user and assistant must alternate
    bool tools = true;
    bool bare_tools = true;  // with no description or parameters
    bool calls = true;
    bool several_calls = true;
    bool calls_with_content = true;
    bool calls_with_content_and_reasoning = true;
    bool results = true;
    bool unnamed_results = true;
    bool lone_results = true;  // that follow no call

    // The form in which it takes tools and calls.
    bool tools_always_listed = false;  // no tools are an empty list, and not None
    bool arguments_as_text = false;
    bool null_content = false;
    bool short_ids = false;  // nine letters and digits
};

// Renders with the repairs that the traits ask for, and throws if the template fails.
using TrialRender = std::function<std::string(const Conversation&, const TemplateTraits&)>;

TemplateTraits probe_template(const TrialRender& render);

}  // namespace inspan
