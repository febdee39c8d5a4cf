// What `inspan check` found, as text for a bug report and as JSON.
#pragma once

#include "cli/logit_errors.h"
#include "cli/summary.h"

namespace inspan {

enum class Verdict { right, wrong, failed, does_not_fit };

struct Excuse {
    int replica = 0;
    int64_t sequence = 0;
    ExcusedRow tie;
};

// One split of one model. What was not reached is empty.
struct Trial {
    Split split;
    int64_t users = 0;
    Verdict verdict = Verdict::failed;
    std::string problem;
    std::optional<Plan> plan;
    std::optional<double> error;  // of the worst row that is not excused
    double limit = 0;
    int64_t rows = 0;  // of logits that were compared
    std::vector<Excuse> excused;
    std::optional<Measurement> measured;
    Estimate predicted;
};

struct CheckedModel {
    std::string description;
    std::vector<Trial> trials;
};

struct CheckReport {
    Topology topology;
    Workload workload;
    std::vector<CheckedModel> models;

    int64_t count(Verdict verdict) const;
};

// As the flags that ask for it: "--tp 2 --ep 2".
std::string split_flags(Split split);

std::string format_check(const CheckReport& report);
Json check_json(const CheckReport& report);

}  // namespace inspan
