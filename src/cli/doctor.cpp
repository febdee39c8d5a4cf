// inspan doctor: names the cause of a slow link or a hung launch.
#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "base/interrupt.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/placement.h"
#include "doctor/cluster.h"
#include "doctor/hardware.h"
#include "doctor/reader.h"
#include "doctor/report.h"
#include "doctor/snapshot.h"

namespace inspan {
namespace {

struct DoctorOptions {
    std::vector<std::string> files;
    std::string root;
    std::string model;
    std::string format;
    std::string save_path;
    Cluster cluster;
    bool json = false;
};

// ssh and CI runners leave standard input open and never write to it, so the wait for its first byte is
// bounded. Returns that byte, or nothing if there is no input.
std::optional<char> first_piped_byte() {
    constexpr int timeout_s = 10;
    struct stat status{};
    if (fstat(STDIN_FILENO, &status) != 0 || S_ISCHR(status.st_mode)) return std::nullopt;
    for (int second = 0; second < timeout_s; ++second) {
        if (second == 2)
            note("waiting up to {} s for standard input; `inspan doctor -` waits without limit", timeout_s);
        pollfd input{STDIN_FILENO, POLLIN};
        const int ready = poll(&input, 1, 1000);
        check_interrupt();
        if (ready <= 0) continue;
        if (char byte = 0; read(STDIN_FILENO, &byte, 1) == 1) return byte;
        break;
    }
    note("nothing came on standard input, so this machine is examined");
    return std::nullopt;
}

doctor::ByteSource after_byte(char byte, doctor::ByteSource rest) {
    return [first = std::optional(byte), rest = std::move(rest)](char* buffer, size_t size) mutable {
        if (!first) return rest(buffer, size);
        buffer[0] = *std::exchange(first, std::nullopt);
        return size_t{1};
    };
}

bool read_file(doctor::Reader& reader, const std::string& path) {
    if (path == "-") return reader.read(doctor::bytes_of(STDIN_FILENO, "standard input"), "standard input");
    const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (file.get() < 0) throw bad_input("cannot open {}: {}", path, std::strerror(errno));
    return reader.read(doctor::bytes_of(file.get(), path), path);
}

doctor::Report examine(const DoctorOptions& options, const std::optional<ModelOutline>& model) {
    const bool asks_machine = !options.root.empty() || !options.save_path.empty();
    const std::optional<char> piped =
        options.files.empty() && !asks_machine ? first_piped_byte() : std::nullopt;
    doctor::Reader reader;
    std::vector<std::string> unread;
    if (piped) {
        reader.read(after_byte(*piped, doctor::bytes_of(STDIN_FILENO, "standard input")), "standard input");
    } else if (options.files.empty() || asks_machine) {
        const std::string text = doctor::snapshot(options.root.empty() ? "/" : options.root);
        if (!options.save_path.empty()) write_text(options.save_path, text);
        reader.read(doctor::bytes_of(text), options.save_path.empty() ? "snapshot" : options.save_path);
    }
    for (const std::string& path : options.files) {
        if (!read_file(reader, path)) unread.push_back(path + ": nothing in it was recognised");
    }
    const doctor::Facts facts = reader.finish();
    doctor::Report report = doctor::make_report(facts);
    report.unchecked.insert(report.unchecked.end(), unread.begin(), unread.end());
    doctor::price_links(report.findings, facts, model);
    return report;
}

doctor::Report examine_hosts(const DoctorOptions& options, const std::optional<ModelOutline>& model) {
    if (options.files.empty()) return doctor::examine_cluster(options.cluster, model);
    const doctor::Report files = examine(options, model);
    return doctor::combined(doctor::examine_cluster(options.cluster, model), files);
}

void run_doctor(const DoctorOptions& options) {
    if (options.model.empty() && !options.format.empty())
        throw bad_input("--quant is the format of --model, which is missing");
    const bool has_hosts = !options.cluster.hosts.empty();
    if (has_hosts && !(options.root.empty() && options.save_path.empty()))
        throw bad_input("--root and --save are about one machine, and cannot go with --hosts");
    refuse_to_overwrite(options.save_path, options.files);
    const auto model =
        options.model.empty() ? std::nullopt : std::optional(outline_model(options.model, options.format));
    const doctor::Report report = has_hosts ? examine_hosts(options, model) : examine(options, model);
    print(options.json ? dump_json(doctor::report_to_json(report)) + "\n"
                       : printable(doctor::format_report(report)));
    if (!report.recognised) throw bad_input("nothing in the input was recognised");
    if (report.count(doctor::Severity::error) > 0) throw failure("found {}", report.findings.front().id);
}

}  // namespace

void add_doctor_command(Command& parent) {
    const auto options = std::make_shared<DoctorOptions>();
    Command command = parent.subcommand("doctor", "Name the cause of a slow link or a hung launch");
    command.list("files", "FILE", options->files,
                 "Logs and the output of tools; - for standard input (default: examine this machine)");
    command.text("--root", "FOLDER", options->root,
                 "Examine a copy of a machine's sys, proc and etc; / for this one, beside files");
    command.text("--save", "FILE", options->save_path,
                 "Examine this machine, and keep what was read as text");
    command.text("--model", "MODEL", options->model,
                 "Say what a narrow link costs this model, named as for `plan`");
    command.text("--quant", "FORMAT", options->format, "The model's format, such as Q4_K_M");
    command.flag("--json", options->json, "Print one JSON object");
    add_host_options(command, options->cluster);
    command.on_run([options] { run_doctor(*options); });
}

}  // namespace inspan
