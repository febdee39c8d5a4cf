// Random-weight models of any shape, for benchmarks and tests.
#pragma once

#include "base/file.h"
#include "graph/model_spec.h"

namespace inspan {

// The same spec always gives the same file.
void write_synthetic(const Path& path, const ModelSpec& spec);

}  // namespace inspan
