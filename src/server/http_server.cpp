#include "server/http_server.h"

#include <httplib.h>
#include <poll.h>

#include <future>

#include "base/error.h"

namespace inspan {
namespace {

// Longer than the 5 s for which the OpenAI clients keep a connection, so that they are the ones to close it.
constexpr int idle_limit_s = 15;
constexpr double slice_s = 0.1;

bool is_ready(int socket, short events, double timeout_s) {
    pollfd watched{socket, events};
    return poll(&watched, 1, static_cast<int>(timeout_s * 1000)) > 0;
}

// httplib's own stream limits each read, so a client could hold its thread for ever with a byte now and
// then. This one limits the whole request.
class ClientStream final : public httplib::Stream {
public:
    ClientStream(int socket, const HttpLimits& limits, const std::atomic<bool>& stopping)
        : socket_(socket), limits_(limits), stopping_(stopping) {}

    bool wait_for_request() {
        started_ = {};
        if (!is_readable() &&
            !wait(POLLIN, std::min<double>(idle_limit_s, limits_.client_timeout_s), started_))
            return false;
        started_ = {};
        return true;
    }
    double request_s() const { return started_.seconds(); }
    bool is_late() const { return request_s() >= limits_.client_timeout_s; }

    bool is_readable() const override { return !unread_.empty(); }
    bool wait_readable() const override { return wait(POLLIN, limits_.client_timeout_s, started_); }
    bool wait_writable() const override { return wait(POLLOUT, limits_.client_timeout_s, {}); }
    bool is_peer_alive() const override { return !is_ready(socket_, POLLRDHUP, 0); }

    ssize_t read(char* data, size_t size) override {
        if (unread_.empty()) {
            if (stopping_ || !wait_readable()) return -1;
            const ssize_t count = recv(socket_, buffer_.data(), buffer_.size(), MSG_DONTWAIT);
            if (count <= 0) return count;
            unread_ = {buffer_.data(), static_cast<size_t>(count)};
        }
        size = unread_.copy(data, size);
        unread_.remove_prefix(size);
        return static_cast<ssize_t>(size);
    }

    ssize_t write(const char* data, size_t size) override {
        return wait_writable() ? send(socket_, data, size, MSG_DONTWAIT | MSG_NOSIGNAL) : -1;
    }

    void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
    void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
    socket_t socket() const override { return socket_; }
    time_t duration() const override { return static_cast<time_t>(started_.seconds() * 1000); }

private:
    bool wait(short events, double limit_s, Stopwatch since) const {
        while (since.seconds() < limit_s) {
            if (is_ready(socket_, events, slice_s)) return true;
            if (stopping_) break;
        }
        return false;
    }

    int socket_;
    const HttpLimits& limits_;
    const std::atomic<bool>& stopping_;
    Stopwatch started_;
    std::array<char, 16 * kibibyte> buffer_{};
    std::string_view unread_;
};

// httplib hands its handlers a request alone, and they need to know of its connection.
struct Client {
    ClientStream stream;
    bool is_surplus;
    bool was_refused = false;
    RequestRecord record;
};
thread_local Client* client = nullptr;

// A response lasts as long as its answer, so a pool of threads would make clients wait unseen.
class ThreadEach final : public httplib::TaskQueue {
public:
    bool enqueue(std::function<void()> task) override {
        tasks_.remove_if([](const std::future<void>& each) {
            return each.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
        });
        try {
            tasks_.push_back(std::async(std::launch::async, std::move(task)));
        } catch (const std::system_error&) {
            return false;
        }
        return true;
    }
    void shutdown() override { tasks_.clear(); }

private:
    std::list<std::future<void>> tasks_;
};

void fill(httplib::Response& target, HttpResponse response) {
    target.status = response.status;
    if (response.status == 401) target.set_header("WWW-Authenticate", "Bearer");
    if (response.status == 429 || response.status == 503) target.set_header("Retry-After", "1");
    if (response.status == 204) return;
    if (!response.stream) return target.set_content(std::move(response.body), response.type);
    // Without this, nginx collects the whole stream before it passes any on.
    target.set_header("X-Accel-Buffering", "no");
    target.set_chunked_content_provider(response.type, [stream = std::move(response.stream)](
                                                           size_t /*offset*/, httplib::DataSink& sink) {
        bool sound = true;
        stream([&](std::string_view text) {
            return sound = sound && (text.empty() || sink.write(std::to_address(text.begin()), text.size()));
        });
        if (sound) sink.done();
        return sound;
    });
}

HttpRequest plain(const httplib::Request& request) {
    return {request.method, request.path,
            [&request](const char* name) { return request.get_header_value(name); },
            [stream = &client->stream] { return !stream->is_peer_alive(); }, client->record};
}

}  // namespace

class HttpServer::Listener final : public httplib::Server {
public:
    Listener(const std::string& host, int port, HttpLimits limits, HttpHandlers handlers)
        : limits_(limits), handlers_(std::move(handlers)) {
        configure();
        route();
        errno = 0;
        port_ = port == 0 ? bind_to_any_port(host) : bind_to_port(host, port) ? port : -1;
        if (port_ < 0) {
            throw bad_input("cannot listen on {} port {}: {}. Choose another --host or --port", host, port,
                            errno != 0 ? std::strerror(errno) : "no such address");
        }
        // httplib's backlog of 5 would drop connections that arrive together.
        ::listen(svr_sock_, SOMAXCONN);
        thread_ = std::thread([this] { listen_after_bind(); });
        wait_until_ready();
    }

    ~Listener() override {
        stopping_ = true;
        while (connections_ > 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));
        stop();
        thread_.join();
    }

    int port() const { return port_; }

private:
    void configure() {
        new_task_queue = [] { return new ThreadEach; };
        // The default, SO_REUSEPORT, would let two servers share a port without a word.
        set_socket_options(
            [](socket_t socket) { httplib::set_socket_opt(socket, SOL_SOCKET, SO_REUSEADDR, 1); });
        set_tcp_nodelay(true);
        set_payload_max_length(limits_.body_bytes);
        set_keep_alive_timeout(idle_limit_s);
        set_default_headers(
            {{"Cache-Control", "no-store"},
             {"X-Content-Type-Options", "nosniff"},
             {"Content-Security-Policy",
              "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; connect-src 'self'; "
              "img-src data:; frame-ancestors 'none'"}});
    }

    void route() {
        set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
            if (client->is_surplus)
                throw ApiError(
                    503, fmt::format("the server is at its limit of {} connections", limits_.connections));
            if (std::optional<HttpResponse> early = handlers_.screen(plain(request))) {
                fill(response, std::move(*early));
                return HandlerResponse::Handled;
            }
            return HandlerResponse::Unhandled;
        });
        Post(".*", [this](const httplib::Request& request, httplib::Response& response,
                          const httplib::ContentReader& reader) {
            fill(response, handlers_.post(plain(request), read_body(request, response, reader)));
        });
        set_exception_handler([this](const httplib::Request& request, httplib::Response& response,
                                     const std::exception_ptr& thrown) {
            try {
                std::rethrow_exception(thrown);
            } catch (const std::exception&) {
                refuse(request, response, current_api_error());
            }
        });
        set_error_handler([this](const httplib::Request& request, httplib::Response& response) {
            client->was_refused = true;
            if (response.body.empty()) refuse(request, response, unreadable(response.status));
        });
        set_post_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
            for (const auto& [name, value] : handlers_.headers(plain(request)))
                response.set_header(name, value);
            client->record.method = request.method;
            client->record.path = request.path;
            client->record.status = response.status;
        });
    }

    void refuse(const httplib::Request& request, httplib::Response& response, const ApiError& error) const {
        client->record.error = error.code();
        fill(response, {.status = error.status(),
                        .body = dump_ordered_json(handlers_.error_body(plain(request), error))});
    }

    ApiError unreadable(int status) const {
        if (status == 413)
            return {413, fmt::format("the request is larger than the limit of {}",
                                     format_bytes(limits_.body_bytes))};
        if (client->stream.is_late())
            return {408, fmt::format("the request did not arrive within {:g} s", limits_.client_timeout_s)};
        return {std::max(status, 400), "the request is not valid HTTP, or its headers are too long"};
    }

    std::string read_body(const httplib::Request& request, const httplib::Response& response,
                          const httplib::ContentReader& reader) const {
        if (request.is_multipart_form_data()) throw ApiError(400, "the body must be JSON, not a form");
        if (std::cmp_greater(request.get_header_value_u64("Content-Length"), limits_.body_bytes))
            throw unreadable(413);
        std::string body;
        const auto take = [&](const char* data, size_t size) {
            body.append(data, size);
            return true;
        };
        if (!reader(take)) throw unreadable(response.status);
        return body;
    }

    bool process_and_close_socket(socket_t socket) override {
        const Descriptor owner(socket);
        const int count = ++connections_;
        // Connections beyond the limit get a moment to be told so, unless there are too many even for that.
        HttpLimits limits = limits_;
        if (count > limits.connections) limits.client_timeout_s = 1;
        Client own{{socket, limits, stopping_}, count > limits.connections};
        client = &own;
        bool closed = count > 2 * limits.connections;
        while (!closed && !own.was_refused && !stopping_ && own.stream.wait_for_request()) {
            const auto ignore_ranges = [](httplib::Request& request) { request.ranges.clear(); };
            const bool is_sound = process_request(own.stream, "", 0, "", 0, false, closed, ignore_ranges);
            log_request(std::exchange(own.record, {}), own.stream.request_s());
            if (!is_sound) break;
        }
        client = nullptr;
        ::shutdown(socket, SHUT_RDWR);
        --connections_;
        return true;
    }

    const HttpLimits limits_;
    const HttpHandlers handlers_;
    int port_ = 0;
    std::atomic<bool> stopping_ = false;
    std::atomic<int> connections_ = 0;
    std::thread thread_;
};

HttpServer::HttpServer(const std::string& host, int port, HttpLimits limits, HttpHandlers handlers)
    : listener_(std::make_unique<Listener>(host, port, limits, std::move(handlers))) {}

HttpServer::~HttpServer() = default;

int HttpServer::port() const {
    return listener_->port();
}

}  // namespace inspan
