// Checks a GGUF file's tokenizer before libllama loads it, which trusts the file and aborts on surprises.
#pragma once

#include "formats/model_file.h"

namespace inspan {

// False for a model that takes only token ids. Throws for a kind of tokenizer that is not supported.
bool has_gguf_tokenizer(const Fields& metadata);

void check_gguf_vocabulary(const ModelFile& model);

// Each as "left right".
std::vector<std::string> read_gguf_merges(const ModelFile& model);

}  // namespace inspan
