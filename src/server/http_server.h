// The part of cpp-httplib that the server uses, behind a small header, and with limits on every client.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "server/api_error.h"

namespace inspan {

struct HttpLimits {
    Bytes body_bytes = 8 * mebibyte;
    int connections = 0;
    double client_timeout_s = 30;  // to send a whole request, or to accept any of a response
};

struct HttpRequest {
    std::string method;
    std::string path;
    std::string authorization;
    std::function<bool()> is_gone;  // valid until the response has been sent
};

struct HttpResponse {
    // Returns false once the client takes no more.
    using Write = std::function<bool(std::string_view)>;

    int status = 200;
    std::string type = "application/json";
    std::string body;
    std::function<void(const Write&)> stream;  // in place of a body
};

// Both are called on the thread of a connection, and may throw an ApiError.
struct HttpHandlers {
    // Sees every request before its body is read. Only a POST may go without a response.
    std::function<std::optional<HttpResponse>(const HttpRequest&)> screen;
    std::function<HttpResponse(const HttpRequest&, std::string_view body)> post;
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
