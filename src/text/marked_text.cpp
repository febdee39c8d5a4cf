#include "text/marked_text.h"

#include <algorithm>

namespace inspan {

MarkedText MarkedText::literal(std::string bytes) {
    MarkedText text(std::move(bytes));
    if (!text.empty()) text.literals_.push_back({0, text.size()});
    return text;
}

bool MarkedText::has_literal(size_t begin, size_t end) const {
    const auto first = std::ranges::upper_bound(literals_, begin, {}, &Range::end);
    return first != literals_.end() && first->begin < end;
}

MarkedText& MarkedText::operator+=(const MarkedText& more) {
    for (const auto [begin, end] : more.literals_) {
        if (literals_.empty() || literals_.back().end < size() + begin)
            literals_.push_back({size() + begin, 0});
        literals_.back().end = size() + end;
    }
    bytes_ += more.bytes_;
    return *this;
}

MarkedText MarkedText::substr(size_t begin, size_t size) const {
    MarkedText part(bytes_.substr(begin, size));
    const size_t end = begin + part.size();
    for (auto range = std::ranges::upper_bound(literals_, begin, {}, &Range::end);
         range != literals_.end() && std::max(range->begin, begin) < end; ++range) {
        part.literals_.push_back({std::max(range->begin, begin) - begin, std::min(range->end, end) - begin});
    }
    return part;
}

}  // namespace inspan
