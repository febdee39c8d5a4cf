// Shell commands that launch a plan with another engine.
#pragma once

#include "hub/outline.h"
#include "planner/report.h"

namespace inspan {

bool can_emit_for(const Engine& engine);

// For the best candidate, which must fit. Every line that is not a command is a shell comment.
std::string emit_commands(const Report& report, const ModelOutline& model);

}  // namespace inspan
