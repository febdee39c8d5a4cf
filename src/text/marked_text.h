// Text that knows which of its bytes are literal: those of a request, which never spell a special token.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace inspan {

class MarkedText {
public:
    struct Range {
        size_t begin;
        size_t end;
    };

    MarkedText() = default;
    // None of it is literal.
    MarkedText(std::string bytes) : bytes_(std::move(bytes)) {}
    MarkedText(const char* bytes) : bytes_(bytes) {}
    // All of it is.
    static MarkedText literal(std::string bytes);

    const std::string& bytes() const { return bytes_; }
    size_t size() const { return bytes_.size(); }
    bool empty() const { return bytes_.empty(); }
    // Rising, and apart from each other.
    const std::vector<Range>& literals() const { return literals_; }
    bool has_literal(size_t begin, size_t end) const;

    MarkedText& operator+=(const MarkedText& more);
    friend MarkedText operator+(MarkedText left, const MarkedText& right) { return std::move(left += right); }
    MarkedText substr(size_t begin, size_t size = std::string::npos) const;

    // Each run of bytes, literal or not, is replaced by `change(run)`.
    template <class Change>
    MarkedText changed(const Change& change) const {
        const std::string_view all = bytes_;
        MarkedText result;
        size_t done = 0;
        for (const auto [begin, end] : literals_) {
            result += change(all.substr(done, begin - done));
            result += literal(change(all.substr(begin, end - begin)));
            done = end;
        }
        return std::move(result) + change(all.substr(done));
    }

private:
    std::string bytes_;
    std::vector<Range> literals_;
};

}  // namespace inspan
