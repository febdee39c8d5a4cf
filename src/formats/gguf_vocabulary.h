// Checks a GGUF file's tokenizer before libllama loads it, which trusts the file and aborts on surprises.
#pragma once

#include "formats/model_file.h"

namespace inspan {

void check_gguf_vocabulary(const ModelFile& model);

}  // namespace inspan
