#include "hub/hub_model.h"

#include <algorithm>
#include <cstring>

#include "base/cache.h"
#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "families/describe.h"
#include "formats/checkpoint.h"
#include "formats/gguf_spec.h"
#include "formats/gguf_vocabulary.h"
#include "formats/quantization_config.h"
#include "formats/vocabulary.h"

namespace inspan {
namespace {

const HubFile& required(const HubRepository& repository, const std::string& path) {
    const HubFile* file = repository.find(path);
    if (file == nullptr) throw bad_input("the repository {} has no {}", repository.name(), path);
    return *file;
}

// Whether the file's name, before any part numbers, ends in `quant`: F16 must not match BF16.
bool is_named_for(const std::string& path, const std::string& quant) {
    const size_t suffix = gguf_part_names(path).size() > 1 ? 20 : 5;
    const std::string stem = "/" + lower(path.substr(0, path.size() - suffix));
    return stem.size() > quant.size() && stem.ends_with(lower(quant)) &&
           std::isalnum(static_cast<unsigned char>(stem[stem.size() - quant.size() - 1])) == 0;
}

// Runs `check`, which reads headers from the hub and refuses what would not load, and then downloads. A
// mirror that cannot serve parts of files is no reason to stop, and a broken network is the download's to
// report.
void check_and_download(const HubRepository& repository, std::span<const HubFile> parts, const Path& folder,
                        const std::function<void()>& check) {
    const auto is_here = [&](const HubFile& part) { return std::filesystem::exists(folder / part.path); };
    try {
        if (!std::ranges::all_of(parts, is_here)) check();
    } catch (const Error& error) {
        if (error.code() != ExitCode::failed) throw;
        note("the tensors will be checked only after the download: {}", error.what());
    }
    for (const HubFile& part : parts) repository.download(part, folder / part.path);
}

Path fetch_gguf(const HubRepository& repository, const Path& folder, std::span<const HubFile> parts) {
    check_and_download(repository, parts, folder, [&] {
        const std::vector<GgufHeader> headers = read_gguf_headers(repository, parts);
        spec_from_gguf(headers);
        has_gguf_tokenizer(headers.front().fields());
    });
    return folder / parts.front().path;
}

Safetensors remote_safetensors(const HubRepository& repository, std::span<const HubFile> files) {
    std::vector<Safetensors::Part> parts;
    for (const HubFile& file : files) {
        const auto read = [&repository, file](Bytes offset, std::span<std::byte> bytes) {
            std::memcpy(bytes.data(), repository.read(file, offset, std::ssize(bytes)).data(), bytes.size());
        };
        parts.push_back({repository.name() + "/" + file.path, file.size, read});
    }
    return {repository.name(), std::move(parts)};
}

// Any file but the weights.
Path fetch_small(const HubRepository& repository, const Path& folder, const std::string& path) {
    const HubFile& file = required(repository, path);
    if (file.size > most_tokenizer_bytes)
        throw bad_input("{}/{} is absurdly large: {}", repository.name(), path, format_bytes(file.size));
    repository.download(file, folder / path);
    return folder / path;
}

std::vector<HubFile> checkpoint_parts(const HubRepository& repository, const Path& folder) {
    if (repository.find(safetensors_single_name) != nullptr ||
        repository.find(safetensors_index_name) == nullptr)
        return {required(repository, safetensors_single_name)};
    const Json index = read_json(fetch_small(repository, folder, safetensors_index_name), most_index_bytes);
    std::vector<HubFile> parts;
    for (const std::string& path : safetensors_part_names(Fields(index, repository.name())))
        parts.push_back(required(repository, path));
    return parts;
}

// What cannot be imported is refused before gigabytes are fetched.
Path fetch_checkpoint(const HubRepository& repository, const Path& folder, const std::string& quant_name) {
    const std::optional<Quant> quant =
        quant_name.empty() ? std::nullopt : std::optional(quant_named(quant_name));
    if (quant) check_import_quant(*quant);
    const Json json = read_config_json(fetch_small(repository, folder, "config.json"));
    const Fields config(json, repository.name());
    const int64_t vocabulary_size = describe(config, repository.name()).vocabulary;
    read_quantization_config(config);
    for (const char* path : vocabulary_file_names) {
        if (repository.find(path) != nullptr) fetch_small(repository, folder, path);
    }
    const std::vector<HubFile> parts = checkpoint_parts(repository, folder);
    check_and_download(repository, parts, folder, [&] {
        check_checkpoint(config, CheckpointFiles(remote_safetensors(repository, parts), config));
        import_vocabulary(folder, vocabulary_size);
    });
    return import_checkpoint(folder, Path(repository.name()).filename(), quant);
}

}  // namespace

std::vector<HubFile> choose_gguf(const HubRepository& repository, const std::string& quant) {
    const bool has_checkpoint = repository.find(safetensors_single_name) != nullptr ||
                                repository.find(safetensors_index_name) != nullptr;
    std::vector<std::string> models;
    for (const HubFile& file : repository.files()) {
        if (!file.path.ends_with(".gguf") || file.path.find("mmproj") != std::string::npos) continue;
        if (gguf_part_names(file.path).front() == file.path) models.push_back(file.path);
    }
    auto chosen = std::ranges::find_if(models, [&](const std::string& path) {
        return is_named_for(path, quant.empty() ? "Q4_K_M" : quant);
    });
    if (chosen == models.end() && quant.empty() && models.size() == 1) chosen = models.begin();
    if (models.empty() || (has_checkpoint && (quant.empty() || chosen == models.end()))) return {};
    if (chosen == models.end()) {
        throw bad_input("{} has no GGUF file for {}; add one of its quantisations as :QUANT. It has {}",
                        repository.name(), quant.empty() ? "Q4_K_M, the default" : quant,
                        fmt::join(models, ", "));
    }
    std::vector<HubFile> parts;
    for (const std::string& path : gguf_part_names(*chosen)) parts.push_back(required(repository, path));
    return parts;
}

std::vector<GgufHeader> read_gguf_headers(const HubRepository& repository, std::span<const HubFile> parts) {
    std::vector<GgufHeader> headers;
    for (const HubFile& part : parts) {
        const auto read = [&](Bytes offset, Bytes size) { return repository.read(part, offset, size); };
        headers.push_back(read_gguf_header(read, part.size, repository.name() + "/" + part.path));
    }
    return headers;
}

Path fetch_hub_model(const std::string& name, const std::string& quant) {
    check_repository_name(name);
    const Path home = cache_folder("hub") / name;
    // Holds the path of the finished model, relative to itself, so that the cache can be moved.
    const Path reference = home / ((quant.empty() ? "default" : name_key(quant)) + ".ref");
    if (std::filesystem::exists(reference)) {
        const Path known = (home / read_text(reference, 4 * kibibyte)).lexically_normal();
        const auto exists = [](const std::string& part) { return std::filesystem::is_regular_file(part); };
        if (std::ranges::all_of(gguf_part_names(known), exists)) return known;
    }
    const HubRepository repository(name);
    const Path folder = home / repository.commit();
    const std::vector<HubFile> parts = choose_gguf(repository, quant);
    Path model =
        parts.empty() ? fetch_checkpoint(repository, folder, quant) : fetch_gguf(repository, folder, parts);
    try {
        write_text(reference, model.lexically_relative(home).string());
    } catch (const Error& error) {
        // The model is whole, though the cache is full or read-only.
        note("the hub will be asked again next time: {}", error.what());
    }
    return model;
}

}  // namespace inspan
