#include "server/api/endpoints.h"

#include <openssl/crypto.h>

#include "base/strings.h"
#include "server/api/completion_response.h"
#include "server/api/reports.h"

namespace inspan {

extern const char* const server_page_text;
extern const char* const server_script_text;

namespace {

constexpr std::string_view chat_path = "/v1/chat/completions";
constexpr std::string_view text_path = "/v1/completions";

// A base address that ends in a slash gives paths such as /v1//models.
std::string tidy(std::string path) {
    path.erase(std::unique(path.begin(), path.end(), [](char a, char b) { return a == '/' && b == '/'; }),
               path.end());
    if (path.size() > 1 && path.back() == '/') path.pop_back();
    return path;
}

HttpResponse json_response(const Json& json) {
    return {.body = dump_json(json)};
}

}  // namespace

Endpoints::Endpoints(std::string model, std::string api_key, const Prompter& prompter, RequestTable& table)
    : model_(std::move(model)), api_key_(std::move(api_key)), prompter_(prompter), table_(table) {}

HttpHandlers Endpoints::handlers() {
    return {std::bind_front(&Endpoints::screen, this), std::bind_front(&Endpoints::post, this)};
}

void Endpoints::watch(const ReplicaSupervisor* supervisor) {
    const std::scoped_lock lock(mutex_);
    supervisor_ = supervisor;
}

std::vector<ReplicaStatus> Endpoints::replicas() const {
    const std::scoped_lock lock(mutex_);
    return supervisor_ != nullptr ? supervisor_->status() : std::vector<ReplicaStatus>();
}

void Endpoints::authorise(const HttpRequest& request) const {
    if (api_key_.empty()) return;
    const std::string_view header = request.authorization;
    const std::string_view key = lower(header.substr(0, 7)) == "bearer " ? trim(header.substr(7)) : "";
    if (key.size() != api_key_.size() ||
        CRYPTO_memcmp(std::to_address(key.begin()), api_key_.data(), key.size()) != 0)
        throw ApiError(401, "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'",
                       "invalid_api_key");
}

void Endpoints::require_service() const {
    if (const std::string obstacle = table_.obstacle(); !obstacle.empty())
        throw ApiError(503, obstacle, "unavailable");
}

std::optional<HttpResponse> Endpoints::get(const std::string& path) const {
    if (path == "/") return HttpResponse{200, "text/html; charset=utf-8", server_page_text};
    if (path == "/page.js") return HttpResponse{200, "text/javascript; charset=utf-8", server_script_text};
    if (path == "/health") {
        require_service();
        return json_response({{"status", "ok"}});
    }
    if (path == "/metrics")
        return HttpResponse{200, "text/plain; version=0.0.4; charset=utf-8",
                            format_metrics(table_.totals(), replicas())};
    if (path == "/status") {
        Json status = status_json(table_.totals(), replicas());
        status.update({{"model", model_}, {"context", prompter_.context()}, {"obstacle", table_.obstacle()}});
        return json_response(status);
    }
    if (!path.starts_with("/v1/models")) return std::nullopt;
    const Json model = {{"id", model_},
                        {"object", "model"},
                        {"created", started_},
                        {"owned_by", "inspan"},
                        {"max_model_len", prompter_.context()}};
    if (path == "/v1/models") return json_response({{"object", "list"}, {"data", Json::array({model})}});
    if (path == tidy("/v1/models/" + model_)) return json_response(model);
    throw ApiError(404, fmt::format("this server has only the model '{}'", model_), "model_not_found",
                   "model");
}

std::optional<HttpResponse> Endpoints::screen(const HttpRequest& request) const {
    const std::string path = tidy(request.path);
    if (path != "/" && path != "/page.js" && path != "/health") authorise(request);
    if (path == chat_path || path == text_path) {
        if (request.method != "POST") throw ApiError(405, fmt::format("{} takes POST", path));
        // httplib matches the path as it was sent, with a regular expression that recurses.
        if (request.path.size() < 100) return std::nullopt;
    }
    std::optional<HttpResponse> response = get(path);
    if (!response) {
        throw ApiError(404,
                       fmt::format("nothing is at {:.100}; inspan has {}, {} and /v1/models", path, chat_path,
                                   text_path),
                       "unknown_url");
    }
    if (request.method != "GET" && request.method != "HEAD")
        throw ApiError(405, fmt::format("{} takes GET", path));
    return response;
}

HttpResponse Endpoints::post(const HttpRequest& request, std::string_view body) const {
    CompletionRequest asked = read_completion_request(tidy(request.path) == chat_path ? Api::chat : Api::text,
                                                      parse_json(body, "the request"), prompter_);
    const bool streams = asked.stream;
    const auto completion =
        std::make_shared<CompletionResponse>(std::move(asked), table_, prompter_.pieces(), model_);
    if (!streams) return json_response(completion->collect(request.is_gone));
    return {.type = "text/event-stream",
            .stream = [completion, is_gone = request.is_gone](const HttpResponse::Write& write) {
                completion->stream(is_gone, write);
            }};
}

}  // namespace inspan
