// A checkpoint's weights as GGUF arranges them: experts stacked, rotated pairs side by side, and the latent
// expansions apart.
#pragma once

#include "base/range.h"
#include "formats/checkpoint_files.h"
#include "model/spec.h"

namespace inspan {

class CheckpointTensors {
public:
    // Throws unless the files hold exactly the tensors that `spec` needs. `config` is its config.json.
    CheckpointTensors(const CheckpointFiles& files, const Fields& config, const ModelSpec& spec);

    // The ggml type that is closest to the stored one.
    ggml_type nearest_type(const TensorSpec& tensor) const;
    std::string name_of(const TensorSpec& tensor, int64_t expert) const {
        return source_of(tensor, expert).name;
    }

    // Rows are counted on through the experts, and must belong to one. Safe from several threads.
    std::vector<float> read(const TensorSpec& tensor, Range rows) const;
    // False, with nothing read, unless the stored codes are of the tensor's type.
    bool copy_codes(const TensorSpec& tensor, Range rows, std::byte* blocks) const;

private:
    struct Source {
        std::string name;
        std::vector<int64_t> shape;
        int64_t first_row = 0;  // counted through all axes but the last
    };

    Source source_of(const TensorSpec& tensor, int64_t expert) const;
    void check(const Source& source, const std::string& origin) const;
    void read_rows(const Source& source, int64_t first, std::span<float> values) const;
    int64_t stored_output(const TensorSpec& tensor, int64_t index) const;
    void read_halves(const TensorSpec& tensor, const Source& source, Range rows,
                     std::span<float> values) const;
    void read_expansion(const TensorSpec& tensor, const Source& source, Range rows, float* values) const;

    const CheckpointFiles& files_;
    ModelConfig config_;
    bool pairs_halves_;  // where GGUF pairs neighbours
};

}  // namespace inspan
