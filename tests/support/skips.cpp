#include "support/skips.h"

#include "support/process.h"

namespace inspan::test {
namespace {

constexpr std::string_view withheld = "the hub withholds its model: ";

// Prints why the file is not to be had, or nothing. Any other answer, a 500 too, excuses no test.
constexpr const char* ask_hub = R"(
import os, sys, urllib.error, urllib.request
endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
url = f"{endpoint}/{sys.argv[1]}/resolve/main/{sys.argv[2]}"
try:
    urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=30)
except urllib.error.HTTPError as error:
    if error.code in (403, 404):
        print(url, error)
except OSError as error:
    print(url, error)
)";

}  // namespace

std::optional<std::string> why_withheld(const std::string& repository, const std::string& file) {
    const std::string python = TEST_PROGRAMS "/python";
    const Outcome answer = Process({python, "-c", ask_hub, repository, file}).wait();
    if (answer.code != 0) throw failure("could not ask the hub: {}", answer.err);
    if (answer.out.empty()) return std::nullopt;
    return std::string(withheld) + answer.out;
}

void SkipsFail::OnTestEnd(const testing::TestInfo& test) {
    const testing::TestResult& result = *test.result();
    if (!result.Skipped()) return;
    for (int i = 0; i < result.total_part_count(); ++i) {
        if (std::string_view(result.GetTestPartResult(i).message()).starts_with(withheld)) return;
    }
    ADD_FAILURE() << "this test skipped, and INSPAN_TESTS_MUST_RUN is set; give the machine what it needs";
}

}  // namespace inspan::test
