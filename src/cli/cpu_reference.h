// The reference of `inspan check`: an unsharded run in this process, which also shows how near its routing
// came to a tie.
#pragma once

#include "base/batch.h"
#include "cli/logit_errors.h"
#include "formats/model_file.h"

namespace inspan {

// For each sequence, what logits_of would take from a replica. Throws if the model does not fit in memory.
std::vector<ReferenceLogits> cpu_reference(const ModelFile& model,
                                           std::span<const std::vector<Token>> sequences, int64_t rows,
                                           ggml_type cache_type);

}  // namespace inspan
