// Runs a parsed template, in bounded time and memory.
#pragma once

#include "chat/jinja/parser.h"

namespace inspan::jinja {

MarkedText render(const Node& root, const Dict& variables, double seconds = 3);

}  // namespace inspan::jinja
