// Owns the requests of a replica and its scheduler, and turns them into steps and outputs.
#pragma once

#include <functional>

#include "base/json.h"
#include "engine/worker/step.h"
#include "sharding/plan.h"

namespace inspan {

// For one thread.
class Stepper {
public:
    // To the ranks, which must run steps in this order.
    using Submit = std::function<void(Step)>;
    // To the front process.
    using Send = std::function<void(std::string_view type, Json body)>;

    Stepper(const Plan& plan, const ModelSpec& spec, Bytes cache_bytes, Submit submit, Send send);
    ~Stepper();

    // Takes any message of engine/requests.h.
    void obey(std::string_view type, const Json& body);
    // Ends the oldest step.
    void complete(const StepResult& result);
    // Submits all steps that are ready.
    void issue_steps();

    bool has_steps_in_flight() const;

private:
    struct State;
    std::unique_ptr<State> state_;
    Submit submit_;
    Send send_;
};

}  // namespace inspan
