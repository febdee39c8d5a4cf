// Takes logits from a deployment, and says how far from the reference they may be.
#pragma once

#include "cli/logit_errors.h"
#include "cli/measure.h"

namespace inspan {

// Gives the replica all but the last `rows` − 1 tokens of each sequence as a prompt, and then those one by
// one. The tokens are fixed, so two runs stay comparable after a near tie.
std::vector<Logits> logits_of(Replica& replica, std::span<const std::vector<Token>> sequences, int64_t rows);

// A few times the error that rounding alone gives. A wrong token or weight gives far more.
double error_limit(const ModelSpec& spec, const Plan& plan, const std::vector<Device>& devices);

}  // namespace inspan
