// Reads and checks the bodies of OpenAI's chat and text completions.
#pragma once

#include "server/api/field.h"
#include "server/completion_request.h"

namespace inspan {

// Both throw an ApiError that names the field at fault.
ChatRequest read_chat_request(const Field& body, const Prompter& prompter);
TextRequest read_text_request(const Field& body, const Prompter& prompter);

}  // namespace inspan
