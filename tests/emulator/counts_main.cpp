// emulator-counts: prints a file of live counts as JSON, or runs a command and writes its totals.
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string_view>

#include "counts.h"

namespace inspan::emulator {
namespace {

// As for env, whose codes these are.
constexpr int own_failure = 125;
constexpr int cannot_run = 126;
constexpr int not_found = 127;

int complain(const std::string& text) {
    std::fprintf(stderr, "emulator-counts: %s\n", text.c_str());
    return own_failure;
}

// Returns the command's wait status. It gets the signals that are sent to us, and does not outlive us.
int run_command(char** command) {
    sigset_t awaited, before;
    sigemptyset(&awaited);
    for (const int number : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM}) sigaddset(&awaited, number);
    std::signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &awaited, &before);
    const pid_t child = fork();
    if (child < 0) return W_EXITCODE(complain("cannot start a process"), 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        sigprocmask(SIG_SETMASK, &before, nullptr);
        execvp(command[0], command);
        const int code = errno == ENOENT ? not_found : cannot_run;
        std::perror(command[0]);
        _exit(code);
    }
    int status = 0;
    while (waitpid(child, &status, WNOHANG) == 0) {
        siginfo_t signal{};
        // The terminal's signals reach the command without our help.
        if (sigwaitinfo(&awaited, &signal) > 0 && signal.si_signo != SIGCHLD && signal.si_code != SI_KERNEL)
            kill(child, signal.si_signo);
    }
    return status;
}

int count_command(const std::string& path, char** command) {
    std::ofstream totals(path);
    std::string live = path + ".live";
    if (!totals) return complain("cannot write " + path);
    totals.close();
    // The command may change its folder.
    if (char* folder = path.starts_with('/') ? nullptr : getcwd(nullptr, 0)) {
        live = folder + ('/' + live);
        std::free(folder);
    }
    unlink(live.c_str());
    if (!keep_counts_in(live)) return complain("cannot write " + live);
    setenv("INSPAN_EMULATOR_COUNTS", live.c_str(), 1);
    const int status = run_command(command);
    unlink(live.c_str());
    totals.open(path);
    if (!(totals << counts_as_json() << '\n' << std::flush)) return complain("cannot write " + path);
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

int print_counts(const std::string& path) {
    if (access(path.c_str(), F_OK) != 0 || !keep_counts_in(path))
        return complain(path + " is not a file that INSPAN_EMULATOR_COUNTS named");
    std::puts(counts_as_json().c_str());
    return 0;
}

}  // namespace
}  // namespace inspan::emulator

int main(int count, char** arguments) {
    if (count == 2) return inspan::emulator::print_counts(arguments[1]);
    if (count > 3 && std::string_view(arguments[1]) == "--into")
        return inspan::emulator::count_command(arguments[2], arguments + 3);
    std::fputs(
        "usage: emulator-counts LIVE_FILE               print the counts so far\n"
        "       emulator-counts --into FILE COMMAND...  count in FILE.live, and leave the totals in FILE\n",
        stderr);
    return 2;
}
