#include "text/lookup.h"

namespace inspan {

std::vector<Token> look_up(std::span<const Token> history, int64_t most) {
    const int64_t size = std::ssize(history);
    const int64_t enough = std::max<int64_t>(most, 8);
    int64_t longest = 1;
    int64_t after = 0;
    for (int64_t end = size - 1; end > longest && longest < enough; --end) {
        int64_t length = 0;
        while (length < std::min(end, enough) && history[end - 1 - length] == history[size - 1 - length])
            ++length;
        if (length <= longest) continue;
        longest = length;
        after = end;
    }
    std::vector<Token> drafts(after > 0 ? std::min(most, longest) : 0);
    // A copy near the end runs into the drafts themselves, as in a text that repeats.
    for (int64_t i = 0; i < std::ssize(drafts); ++i) drafts[i] = history[after + i % (size - after)];
    return drafts;
}

}  // namespace inspan
