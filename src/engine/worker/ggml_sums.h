// Tests each way in which ranks on ggml can sum, and picks the fastest correct one for each size.
#pragma once

#include "backend/ggml/executor.h"
#include "engine/path_trial.h"

namespace inspan {

// All ranks of the stage call this together, and make the same choices. `backend` is null on one that does
// not run on ggml, and `reducer` if the backend offers none.
GgmlSums choose_ggml_sums(const PathTrial& trial, ggml_backend_t backend, DeviceReducer* reducer,
                          bool narrows);

}  // namespace inspan
