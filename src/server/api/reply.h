// Runs a generation for a client, whole or as a stream of events, in the words of any dialect.
#pragma once

#include "server/api/field.h"
#include "server/generation.h"
#include "server/http_server.h"

namespace inspan {

// A POST, and what is at hand to answer it. The body is gone once the route has returned.
struct Exchange {
    Field body;
    const HttpRequest& http;
    const std::string& model;
    const Prompter& prompter;
    RequestTable& table;
};

// A dialect's wording. Either whole() is called, or the others, which give the text of events.
class Reply {
public:
    virtual ~Reply() = default;

    virtual OrderedJson whole(const Generation& finished) = 0;

    // Of the counts, only the prompt's length is known yet.
    virtual std::string opening(const Generation& generation) = 0;
    virtual std::string update(const Generation& generation, const Delta& delta) = 0;
    virtual std::string closing(const Generation& finished) = 0;
    // In place of the rest.
    virtual std::string failure(const Generation& generation, const ApiError& error) = 0;
    // For a stream that has been silent for a while.
    virtual std::string keep_alive(const Generation& /*generation*/) { return ":\n\n"; }
};

// Streams if the body's "stream" is true. Gives up as soon as the client is gone.
HttpResponse respond(const Exchange& exchange, CompletionRequest request, std::shared_ptr<Reply> reply);

HttpResponse json_response(const OrderedJson& json);
// One server-sent event. An empty name gives no "event:" line.
std::string stream_event(const OrderedJson& data, std::string_view name = "");

}  // namespace inspan
