#include "hosts/addresses.h"

#include <netdb.h>

#include <array>
#include <memory>

#include "base/strings.h"
#include "hosts/timeout.h"

namespace inspan {

std::string address_text(const sockaddr* address) {
    std::array<char, NI_MAXHOST> text{};
    getnameinfo(address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
                text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
    return split(text.data(), '%').front();
}

std::optional<std::string> resolve_name(const std::string& name, int family, double limit_s) {
    return answer_within(limit_s, [name, family] {
        const addrinfo wanted{.ai_family = family, .ai_socktype = SOCK_STREAM};
        addrinfo* found = nullptr;
        if (getaddrinfo(name.c_str(), nullptr, &wanted, &found) != 0) return std::string();
        const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
        return address_text(found->ai_addr);
    });
}

}  // namespace inspan
