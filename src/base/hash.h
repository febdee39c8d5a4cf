// Content hashes: integrity checks of downloads, and keys for the cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/mix.h"

struct evp_md_ctx_st;

namespace inspan {

class Hasher {
public:
    enum class Kind { sha1, sha256 };
    explicit Hasher(Kind kind);

    void add(std::span<const std::byte> bytes);
    void add(std::string_view text) { add(std::as_bytes(std::span(text))); }
    std::string finish_as_hex();

private:
    std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

// 16 hexadecimal digits of the SHA-256 of `text`.
std::string short_hash(std::string_view text);

}  // namespace inspan
