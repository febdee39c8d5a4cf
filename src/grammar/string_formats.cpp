#include "grammar/string_formats.h"

#include <fmt/format.h>

#include <map>

namespace inspan {
namespace {

std::string date_pattern() {
    const char* fourth = "(0[48]|[2468][048]|[13579][26])";
    return fmt::format(R"((?!0000)(\d{{4}}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30))"
                       R"(|(0[13578]|1[02])-31)|(\d\d{0}|{0}00)-02-29))",
                       fourth);
}

// With `before` groups ahead of the two colons, at most 7 - before follow.
std::string ipv6_pattern() {
    const std::string group = R"([\da-fA-F]{1,4})";
    const auto groups = [&](int least, int most) {
        return fmt::format("({0}(:{0}){{{1},{2}}})", group, least - 1, most - 1);
    };
    std::string pattern = fmt::format("{}|{}::", groups(8, 8), groups(7, 7));
    for (int before = 0; before < 7; ++before)
        pattern += fmt::format("|{}::{}?", before == 0 ? "" : groups(before, before), groups(1, 7 - before));
    return pattern;
}

std::map<std::string, std::string, std::less<>> format_patterns() {
    const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
    const std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + minute + ")";
    const std::string hours = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
    const std::string label = R"([a-zA-Z\d]+(-+[a-zA-Z\d]+)*)";
    const std::string atom = R"([\w!#$%&'*+/=?^`{|}~-]+)";
    const std::string byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
    const std::string path = R"(([\w.~!$&'()*+,;=:@/?-]|%[\da-fA-F]{2})*)";
    const std::string authority = R"(([\w.~!$&'()*+,;=:-]*@)?[\w.~-]*(:\d+)?)";
    const std::string place = fmt::format("(//{0}([/?]{1})?|(?!//){1})(#{1})?", authority, path);
    const std::string uri = R"([a-z][a-z\d+.-]{0,31}:)" + place;
    // Six of these stay within a name's 253 characters.
    const std::string short_label = R"([a-zA-Z\d]([a-zA-Z\d-]{0,39}[a-zA-Z\d])?)";
    std::map<std::string, std::string, std::less<>> patterns{
        {"date", date_pattern()},
        {"time", time},
        {"date-time", date_pattern() + "T" + time},
        {"duration", R"(P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()" + hours + ")?|" + hours + ")"},
        {"email", fmt::format(R"({0}(\.{0})*@({1}\.)+[a-zA-Z]{{2,}})", atom, label)},
        {"hostname", fmt::format(R"((?!.*--){0}(\.{0}){{0,5}})", short_label)},
        {"ipv4", fmt::format(R"({0}(\.{0}){{3}})", byte)},
        {"ipv6", ipv6_pattern()},
        {"uri", uri},
        {"url", uri},
        {"uri-reference", uri + "|(?![^/?#]*:)" + place},
        {"json-pointer", "(/([^/~]|~[01])*)*"},
        {"uuid", R"([\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12})"},
        {"base64", R"(([a-zA-Z\d+/]{4})*([a-zA-Z\d+/]{2}==|[a-zA-Z\d+/]{3}=)?)"},
    };
    for (int version = 1; version <= 8; ++version) {
        patterns[fmt::format("uuid{}", version)] = fmt::format(
            R"({0}{{8}}-{0}{{4}}-{1}{0}{{3}}-[89abAB]{0}{{3}}-{0}{{12}})", R"([\da-fA-F])", version);
    }
    for (auto& [name, pattern] : patterns) pattern = fmt::format("^({})$", pattern);
    for (const char* name : {"binary", "password", "path", "file-path", "directory-path"}) patterns[name];
    return patterns;
}

}  // namespace

std::optional<std::string> pattern_of_format(std::string_view format) {
    static const auto patterns = format_patterns();
    const auto found = patterns.find(format);
    return found == patterns.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace inspan
