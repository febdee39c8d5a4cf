// The part of cpp-httplib that the server uses, behind a small header, and with limits on every client.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "server/api_error.h"
#include "server/request_log.h"

namespace inspan {

struct HttpLimits {
    Bytes body_bytes = 8 * mebibyte;
    int connections = 0;
    double client_timeout_s = 30;  // to send a whole request, or to accept any of a response
};

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

struct HttpRequest {
    std::string method;
    std::string path;
    // These are valid until the response has been sent.
    std::function<std::string(const char*)> header;  // empty if it is absent
    std::function<bool()> is_gone;
    RequestRecord& record;
};

struct HttpResponse {
    // Returns false once the client takes no more.
    using Write = std::function<bool(std::string_view)>;

    int status = 200;
    std::string type = "application/json";
    std::string body;
    std::function<void(const Write&)> stream;  // in place of a body
};

// All are called on the thread of a connection. The first two may throw an ApiError.
struct HttpHandlers {
    // Sees every request before its body is read. Only a POST may go without a response.
    std::function<std::optional<HttpResponse>(const HttpRequest&)> screen;
    std::function<HttpResponse(const HttpRequest&, std::string_view body)> post;
    // These two also see requests that could not be read.
    std::function<OrderedJson(const HttpRequest&, const ApiError&)> error_body;
    std::function<HttpHeaders(const HttpRequest&)> headers;
};

class HttpServer {
public:
    // Starts answering at once. Port 0 takes a free one.
    HttpServer(const std::string& host, int port, HttpLimits limits, HttpHandlers handlers);
    // Waits for the responses that are under way.
    ~HttpServer();

    int port() const;

private:
    class Listener;
    std::unique_ptr<Listener> listener_;
};

}  // namespace inspan
