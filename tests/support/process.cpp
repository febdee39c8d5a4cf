#include "support/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <sstream>

#include "base/strings.h"

namespace inspan::test {

Arguments args(Arguments first, const std::string& words) {
    for (const std::string& word : split(words, ' ')) {
        if (!word.empty()) first.push_back(word);
    }
    return first;
}

Folder::Folder() {
    std::string name = std::filesystem::temp_directory_path() / "inspan-test-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw failure("cannot create {}", name);
    path_ = name;
}

Folder::~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
}

Json Outcome::json() const {
    if (code != 0) throw failure("exit code {}: {}", code, err);
    return Json::parse(out);
}

Process::Process(const Arguments& command, const Environment& environment, const std::string& input) {
    std::vector<std::string> settings;
    for (const auto& [name, value] : environment) settings.push_back(fmt::format("{}={}", name, value));
    std::vector<const char*> words{"env"};
    for (const auto* list : {&std::as_const(settings), &command}) {
        for (const std::string& word : *list) words.push_back(word.c_str());
    }
    words.push_back(nullptr);
    const std::string out = folder_ / "out";
    const std::string err = folder_ / "err";
    id_ = fork();
    if (id_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(open(input.c_str(), O_RDONLY | O_NOCTTY | O_CLOEXEC), STDIN_FILENO);
    dup2(open(out.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), STDOUT_FILENO);
    dup2(open(err.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), STDERR_FILENO);
    execvp("env", const_cast<char**>(words.data()));
    _exit(127);
}

Process::~Process() {
    if (id_ <= 0) return;
    kill(id_, SIGKILL);
    waitpid(id_, nullptr, 0);
}

std::vector<pid_t> Process::children() const {
    std::vector<pid_t> found;
    for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
        const auto process = parse_integer(entry.path().filename().string());
        if (process &&
            read_bytes(entry.path() / "status").find(fmt::format("\nPPid:\t{}\n", id_)) != std::string::npos)
            found.push_back(*process);
    }
    return found;
}

std::string Process::out() const {
    return read_bytes(folder_ / "out");
}

std::string Process::err() const {
    return read_bytes(folder_ / "err");
}

Outcome Process::wait() {
    int status = 0;
    for (const Stopwatch waited; waitpid(id_, &status, WNOHANG) == 0; usleep(2000)) {
        if (waited.seconds() > 240) throw failure("the program hangs. So far it said: {}", err());
    }
    id_ = 0;
    return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), out(), err()};
}

Arguments inspan_command(Arguments arguments) {
    arguments.insert(arguments.begin(), INSPAN_BINARY);
    return arguments;
}

Outcome inspan(const Arguments& arguments, const Environment& environment) {
    return Process(inspan_command(arguments), environment).wait();
}

bool eventually(const std::function<bool()>& condition) {
    for (const Stopwatch waited; !condition(); usleep(5000)) {
        if (waited.seconds() > 60) return false;
    }
    return true;
}

bool is_alive(pid_t process) {
    const std::string status = read_bytes(fmt::format("/proc/{}/status", process));
    return !status.empty() && status.find("State:\tZ") == std::string::npos;
}

void expect_error(const Outcome& outcome, int code, const std::string& words) {
    EXPECT_EQ(outcome.code, code) << outcome.err;
    EXPECT_EQ(outcome.out, "");
    const size_t error = outcome.err.find("error: ");
    ASSERT_NE(error, std::string::npos) << outcome.err;
    EXPECT_THAT(outcome.err.substr(error), HasSubstr(words));
    EXPECT_THAT(outcome.err.substr(error), Not(HasSubstr("\nerror: ")));
}

std::string error_of(const std::function<void()>& action) {
    try {
        action();
    } catch (const Error& error) {
        return error.what();
    }
    return "";
}

std::string read_bytes(const Path& path) {
    std::ostringstream bytes;
    bytes << std::ifstream(path, std::ios::binary).rdbuf();
    return bytes.str();
}

std::vector<std::string> names_in(const Path& folder) {
    std::vector<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator(folder))
        names.push_back(entry.path().filename());
    std::ranges::sort(names);
    return names;
}

}  // namespace inspan::test
