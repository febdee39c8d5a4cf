#include "hub/hub.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/cache.h"
#include "base/error.h"
#include "base/hash.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/strings.h"

namespace inspan {
namespace {

bool is_hex(std::string_view text, size_t size) {
    return text.size() == size && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool stays_inside(std::string_view path) {
    if (std::ranges::any_of(path, [](unsigned char c) { return c < ' '; })) return false;
    return std::ranges::none_of(split(path, '/'), [](const std::string& part) {
        return part.empty() || part == "." || part == "..";
    });
}

// HF_TOKEN, or what `hf auth login` saved.
std::string find_token() {
    std::string token = environment("HF_TOKEN");
    const Path saved = Path(environment("HF_HOME", environment("HOME") + "/.cache/huggingface")) / "token";
    if (std::error_code error; token.empty() && std::filesystem::exists(saved, error))
        token = read_text(saved, kibibyte);
    token = trim(token);
    if (std::ranges::any_of(token, [](unsigned char c) { return std::isgraph(c) == 0; })) {
        throw bad_input("the hub token holds spaces or control characters; check HF_TOKEN");
    }
    return token;
}

bool has_right_hash(const File& file, const HubFile& expected) {
    const bool git_blob = expected.hash.size() == 40;
    Hasher hasher(git_blob ? Hasher::Kind::sha1 : Hasher::Kind::sha256);
    if (git_blob) hasher.add(fmt::format("blob {}{}", expected.size, '\0'));
    Progress progress("checking " + expected.path, expected.size);
    std::vector<std::byte> buffer(mebibyte);
    for (Bytes offset = 0; offset < expected.size; offset += mebibyte) {
        check_interrupt();
        const auto chunk = std::span(buffer).first(std::min(mebibyte, expected.size - offset));
        file.read(offset, chunk);
        hasher.add(chunk);
        progress.update(offset);
    }
    return hasher.finish_as_hex() == expected.hash;
}

}  // namespace

void check_repository_name(std::string_view name) {
    const auto allowed = [](unsigned char c) {
        return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.' || c == '/';
    };
    if (std::ranges::count(name, '/') != 1 || !std::ranges::all_of(name, allowed) || !stays_inside(name)) {
        throw bad_input("'{}' is not a hub repository; write hf:ORG/REPO or hf:ORG/REPO:QUANT", name);
    }
}

HubRepository::HubRepository(std::string name)
    : name_(std::move(name)),
      endpoint_(environment("HF_ENDPOINT", "https://huggingface.co")),
      token_(find_token()) {
    while (endpoint_.ends_with('/')) endpoint_.pop_back();
    commit_ = newest_commit();
    if (list_files(commit_)) return;
    // Some mirrors list only branches. The branch's files are the commit's if the branch is at that commit
    // both before and after. If a mirror's answers differ in age, a changed file fails its hash.
    for (int attempt = 0; attempt < 3; ++attempt) {
        if (!list_files("main")) {
            throw failure(
                "{} has {}, but lists its files neither at commit {} nor on main (HTTP 404). Name another "
                "mirror in HF_ENDPOINT, or download the model and give its path",
                endpoint_, name_, commit_);
        }
        const std::string before = std::exchange(commit_, newest_commit());
        if (commit_ == before) return;
    }
    throw failure("{} keeps changing while its files are listed; try again when its upload is over", name_);
}

std::string HubRepository::newest_commit() const {
    const Answer answer = ask(endpoint_ + "/api/models/" + name_);
    if (!answer.result.ok()) fail(answer.result, name_);
    std::string commit = Fields(answer.json, origin()).text("sha");
    if (!is_hex(commit, 40)) throw failure("{} names no commit", origin());
    return commit;
}

bool HubRepository::list_files(const std::string& revision) {
    files_.clear();
    std::string page = fmt::format("{}/api/models/{}/tree/{}?recursive=true", endpoint_, name_, revision);
    // Later pages must stay on the same server, which the token is meant for.
    for (int pages = 0; page.starts_with(endpoint_ + "/") && pages < 100; ++pages) {
        const Answer answer = ask(page);
        if (answer.result.status == 404) return false;
        if (!answer.result.ok()) fail(answer.result, name_);
        for (const Json& item : answer.json) {
            const Fields entry(item, origin());
            if (entry.text("type") != "file") continue;
            HubFile file{entry.text("path"), entry.integer("size"),
                         entry.object("lfs").text("oid", entry.text("oid", ""))};
            if (!stays_inside(file.path) || file.size < 0 || file.size > gibibyte << 20)
                throw failure("{} lists the unsafe file '{}'", origin(), file.path);
            files_.push_back(std::move(file));
        }
        page = answer.result.next_page;
    }
    return true;
}

const HubFile* HubRepository::find(std::string_view path) const {
    const auto found = std::ranges::find(files_, path, &HubFile::path);
    return found == files_.end() ? nullptr : &*found;
}

HubRepository::Answer HubRepository::ask(const std::string& url) const {
    std::string body;
    const HttpResult result = http_get({url, token_}, [&](std::span<const std::byte> bytes) {
        body.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
        if (body.size() > 32 * mebibyte)
            throw failure("the hub's answer about {} is larger than 32 MiB", name_);
    });
    return {result, result.ok() ? parse_json(body, "the answer from " + endpoint_) : Json()};
}

void HubRepository::fail(const HttpResult& result, std::string_view what) const {
    constexpr const char* offline =
        "These work offline: a GGUF file, a checkpoint folder, or random weights such as "
        "synthetic:llama-3.2-1b.";
    if (result.status == 401 || result.status == 403 || result.status == 404) {
        throw bad_input(
            "the hub does not serve {} (HTTP {}). Check the name; a private or gated model needs {}. {}",
            what, result.status, token_.empty() ? "HF_TOKEN" : "a token that has access to it", offline);
    }
    const std::string reason = result.error.empty() ? fmt::format("HTTP {}", result.status) : result.error;
    throw failure("cannot fetch {} from {}: {}. Check the network; a download resumes where it stopped. {}",
                  what, endpoint_, reason, offline);
}

std::string HubRepository::url_of(const HubFile& file) const {
    return fmt::format("{}/{}/resolve/{}/{}", endpoint_, name_, commit_, escape_url_path(file.path));
}

std::string HubRepository::read(const HubFile& file, Bytes offset, Bytes size) const {
    std::string part;
    if (size == 0) return part;
    const HttpResult result =
        http_get({url_of(file), token_, offset, offset + size - 1}, [&](std::span<const std::byte> bytes) {
            part.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
            if (std::ssize(part) > size)
                throw failure("{} ignores requests for part of a file, so it cannot serve headers alone",
                              endpoint_);
        });
    if (!result.ok()) fail(result, name_ + "/" + file.path);
    if (std::ssize(part) < size) throw failure("the hub sent less of {} than was asked for", file.path);
    return part;
}

void HubRepository::fetch_rest(const HubFile& file, File& partial) const {
    Progress progress("downloading " + file.path, file.size);
    Bytes done = partial.size();
    for (int fruitless = 0; done < file.size;) {
        const Bytes before = done;
        HttpResult result = http_get({url_of(file), token_, done}, [&](std::span<const std::byte> bytes) {
            if (done + std::ssize(bytes) > file.size)
                throw failure("the hub sent more of {} than it listed", file.path);
            partial.write(bytes);
            progress.update(done += std::ssize(bytes));
        });
        fruitless = done > before ? 0 : fruitless + 1;
        if (result.ok()) result.error = "the file ended early";
        const bool refused = result.status / 100 == 4 && result.status != 429;
        if (refused || fruitless == 3) fail(result, name_ + "/" + file.path);
        std::this_thread::sleep_for(std::chrono::milliseconds(300 * fruitless));
    }
}

void HubRepository::download(const HubFile& file, const Path& target) const {
    make_once(target, [&] {
        File partial = File::append_to(target.string() + ".partial");
        if (partial.size() > file.size) partial.clear();
        require_room(target, file.size - partial.size());
        const bool resumed = partial.size() > 0;
        if (file.size > 4 * mebibyte) {
            note("{} {}/{} ({})", resumed ? "resuming" : "downloading", name_, file.path,
                 format_bytes(file.size));
        }
        fetch_rest(file, partial);
        // The hub hides the hashes of a gated repository's files from its listing.
        if (!is_hex(file.hash, 40) && !is_hex(file.hash, 64)) {
            note("the hub gives no hash for {}, so only its size was checked", file.path);
        } else if (!has_right_hash(partial, file)) {
            std::filesystem::remove(partial.path());
            throw failure("{}/{} arrived damaged: its hash differs from the hub's. It was deleted; try again",
                          name_, file.path);
        }
        partial.publish_as(target);
    });
}

}  // namespace inspan
