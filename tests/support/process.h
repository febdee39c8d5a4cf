// Runs the real program as a user would, with a time limit, and in a folder that is cleaned up.
#pragma once

#include <gmock/gmock.h>
#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/json.h"

namespace inspan::test {

using testing::HasSubstr;
using testing::Not;
using Arguments = std::vector<std::string>;
using Environment = std::map<std::string, std::string>;

// Joins arguments and options written as one string: args({path}, "--tp 2").
Arguments args(Arguments first, const std::string& words);

class Folder {
public:
    Folder();
    ~Folder();
    Folder(const Folder&) = delete;
    Folder& operator=(const Folder&) = delete;

    const Path& path() const { return path_; }
    std::string operator/(const std::string& name) const { return path_ / name; }

private:
    Path path_;
};

struct Outcome {
    int code = -1;  // 128 + the signal, if one ended it
    std::string out;
    std::string err;

    // Fails the test unless the program succeeded.
    Json json() const;
};

class Process {
public:
    // `input` is a file or a terminal to read from.
    explicit Process(const Arguments& command, const Environment& environment = {},
                     const std::string& input = "/dev/null");
    ~Process();
    Process(const Process&) = delete;
    Process& operator=(const Process&) = delete;

    pid_t id() const { return id_; }
    std::vector<pid_t> children() const;
    std::string out() const;
    std::string err() const;
    Outcome wait();

private:
    Folder folder_;
    pid_t id_ = 0;
};

Arguments inspan_command(Arguments arguments);
Outcome inspan(const Arguments& arguments, const Environment& environment = {});

// Polls for up to a minute.
bool eventually(const std::function<bool()>& condition);
bool is_alive(pid_t process);

// Checks for the exit code, nothing on standard output, and exactly one error that holds `words`.
void expect_error(const Outcome& outcome, int code, const std::string& words);

// The message of the Error that `action` throws, or "" if it throws none.
std::string error_of(const std::function<void()>& action);

std::string read_bytes(const Path& path);

// Sorted.
std::vector<std::string> names_in(const Path& folder);

}  // namespace inspan::test
