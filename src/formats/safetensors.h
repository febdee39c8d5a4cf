// Reads rows of the tensors in a checkpoint folder's safetensors files.
#pragma once

#include <ggml.h>

#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/json.h"

namespace inspan {

constexpr const char* safetensors_index_name = "model.safetensors.index.json";
constexpr const char* safetensors_single_name = "model.safetensors";
constexpr Bytes most_index_bytes = 64 * mebibyte;

// The files that an index names. Refuses any that would lie outside the folder.
std::vector<std::string> safetensors_part_names(const Fields& index);

class Safetensors {
public:
    struct Entry {
        ggml_type type;
        std::vector<int64_t> shape;  // slowest-moving axis first
        size_t file;
        Bytes offset;

        // E4M3, which ggml lacks. Its values still need their scales.
        bool is_fp8() const { return type == GGML_TYPE_I8; }
    };

    explicit Safetensors(const Path& folder);

    const std::map<std::string, Entry>& entries() const { return entries_; }

    // Reads consecutive values, starting at index `first`. Safe from several threads.
    void read(const Entry& entry, int64_t first, std::span<float> values) const;

private:
    void add_file(const Path& path);

    std::vector<File> files_;
    std::map<std::string, Entry> entries_;
};

}  // namespace inspan
