// When a test may skip. Under INSPAN_TESTS_MUST_RUN, which CI sets, only for a model that the hub withholds.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <string>

namespace inspan::test {

// The reason for a skip, if the hub refuses the repository's `file` or cannot be reached. A client other than
// inspan's asks, so that no fault of ours can pass for that.
std::optional<std::string> why_withheld(const std::string& repository, const std::string& file);

// Fails every test that skips for another reason.
class SkipsFail : public testing::EmptyTestEventListener {
    void OnTestEnd(const testing::TestInfo& test) override;
};

}  // namespace inspan::test
