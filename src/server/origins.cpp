#include "server/origins.h"

#include <re2/re2.h>

#include "base/error.h"
#include "base/strings.h"

namespace inspan {
namespace {

// As a browser writes it.
std::string plain_origin(const std::string& given) {
    std::string origin = lower(given);
    if (origin.ends_with('/')) origin.pop_back();
    if (origin != "*" && !RE2::FullMatch(origin, R"([a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+)"))
        throw bad_input("--cors takes * or origins such as http://localhost:5173, with no path, not '{}'",
                        given);
    RE2::Replace(&origin, "^(http://.*):80$|^(https://.*):443$", R"(\1\2)");
    return origin;
}

// A reverse proxy may change the Host. A foreign page cannot set any of the other three headers: the browser
// owns the last, and asks before it sends the other two.
bool is_own(const HttpRequest& request, const std::string& origin) {
    const auto names = [&](const char* header) {
        return origin.ends_with("://" + lower(request.header(header)));
    };
    return names("Host") || names("X-Forwarded-Host") || !request.header("X-Inspan-Page").empty() ||
           request.header("Sec-Fetch-Site") == "same-origin";
}

}  // namespace

Origins::Origins(const std::string& list) {
    if (list.empty()) return;
    for (const std::string& origin : split(list, ',')) listed_.push_back(plain_origin(origin));
}

bool Origins::lists(const std::string& origin) const {
    return !origin.empty() &&
           (std::ranges::count(listed_, origin) > 0 || std::ranges::count(listed_, "*") > 0);
}

bool Origins::forbids(const HttpRequest& request) const {
    const std::string origin = lower(request.header("Origin"));
    return !origin.empty() && !lists(origin) && (is_preflight(request) || !is_own(request, origin));
}

HttpHeaders Origins::headers_for(const HttpRequest& request) const {
    if (!lists(lower(request.header("Origin")))) return {};
    HttpHeaders headers{{"Access-Control-Allow-Origin", request.header("Origin")}, {"Vary", "Origin"}};
    if (!is_preflight(request)) return headers;
    headers.insert(headers.end(),
                   {{"Access-Control-Allow-Methods", "GET, POST"},
                    {"Access-Control-Allow-Headers", request.header("Access-Control-Request-Headers")},
                    {"Access-Control-Allow-Private-Network", "true"},
                    {"Access-Control-Max-Age", "600"}});
    return headers;
}

bool is_preflight(const HttpRequest& request) {
    return request.method == "OPTIONS" && !request.header("Origin").empty();
}

}  // namespace inspan
