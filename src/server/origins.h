// Which web pages may use the server. A browser lets any page send it a request, and names that page's
// origin.
#pragma once

#include "server/http_server.h"

namespace inspan {

class Origins {
public:
    // `list` is empty, "*", or origins such as "https://chat.example.org" between commas.
    explicit Origins(const std::string& list);

    // Whether it comes from a page that is not the server's own, and that is not listed.
    bool forbids(const HttpRequest& request) const;
    // Those that let a listed page send the request and read its answer.
    HttpHeaders headers_for(const HttpRequest& request) const;

private:
    bool lists(const std::string& origin) const;

    std::vector<std::string> listed_;
};

bool is_preflight(const HttpRequest& request);

}  // namespace inspan
