// Reads the parts of a request that the dialects of the API have in common.
#pragma once

#include "server/api/field.h"
#include "server/chat_request.h"
#include "server/prompter.h"

namespace inspan {

constexpr int max_logprobs = 20;

// temperature, top_k, top_p, min_p, the penalties, seed, logit_bias, ignore_eos and stop_token_ids.
void read_sampling(const Field& body, const Prompter& prompter, Decoding& decoding);
// -1 stands for no limit.
int64_t read_max_tokens(const Field& field, int64_t fallback = INT32_MAX, int64_t least = 1);
// One text or a list of them.
std::vector<std::string> read_stops(const Field& field);
Token read_token(const Field& field, const Prompter& prompter);

// Text, or a list of parts of the types text, input_text, output_text or refusal, which are joined by
// newlines. Any other part is refused.
std::string read_content(const Field& field);

// From "name", "description", "strict" and the schema under `schema_key`.
Tool read_tool(const Field& definition, std::string_view schema_key = "parameters");
// Shows the tools to the model, and lets it call them. Throws for too many, and for a name that is malformed
// or repeated.
void offer_tools(std::vector<Tool> tools, ChatRequest& request);
// auto, none or required.
ToolChoice read_tool_mode(const Field& field);
// Follows offer_tools(). The model may call only those named, or all if there are none. Throws, naming
// `field`, for a name that is not a tool's, and if a call is required of no tools.
void choose_tools(const Field& field, ToolChoice choice, const std::vector<std::string>& names,
                  ChatRequest& request);

// Any JSON object, or one that fits the "schema" beside "strict" in `definition`. `type` is text, json_object
// or json_schema.
void read_format(const Field& type, const Field& definition, AnswerRules& rules);

struct Thinking {
    std::optional<bool> enabled;  // otherwise an effort or a budget decides: "none" and 0 turn it off
    std::string effort;
    std::optional<int64_t> budget;  // in tokens
};
// Gives the template these, under the names that templates know, and the body's chat_template_kwargs, which
// win.
void set_variables(const Field& body, const Thinking& thinking, Conversation& conversation);

}  // namespace inspan
