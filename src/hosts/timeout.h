// A time limit for calls that have none of their own, such as those into a driver or a name server.
#pragma once

#include <functional>
#include <optional>
#include <string>

namespace inspan {

// Empty if `ask` has not returned in time. It then goes on, on a thread of its own, so it must own all that
// it uses.
std::optional<std::string> answer_within(double timeout_s, std::function<std::string()> ask);

}  // namespace inspan
