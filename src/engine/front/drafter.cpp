#include "engine/front/drafter.h"

#include "base/log.h"
#include "engine/front/survey.h"
#include "text/tokenizer.h"

namespace inspan {
namespace {

// A long prompt takes the draft several rounds, and keeps what it has computed from one to the next.
constexpr double longest_round_s = 0.5;
constexpr int64_t modest_context = 16384;

// Fine-tunes rename a few special tokens and pad their tables, and that only costs draft tokens.
void check_vocabularies(const ModelFile& draft, const ModelFile& target) {
    const Tokenizer ours(draft);
    const Tokenizer theirs(target);
    const int64_t shared = std::min(draft.spec().vocabulary, target.spec().vocabulary);
    int64_t equal = 0;
    for (Token token = 0; token < shared; ++token)
        equal += ours.spelling(token) == theirs.spelling(token) ? 1 : 0;
    if (10 * equal >= 9 * target.spec().vocabulary) return;
    throw bad_input(
        "--draft needs a model with the same tokenizer, and {} has only {} of the {} tokens of {}",
        draft.spec().name, equal, target.spec().vocabulary, target.spec().name);
}

std::string usual_device(const DeviceQuery& query) {
    const Device first = survey_devices({}, query).devices.front();
    return first.is_cpu() ? "cpu" : first.name;
}

}  // namespace

Drafter::Drafter(const Path& path, const ModelFile& target, const Placement& placement,
                 const std::string& device)
    : model_(path), target_vocabulary_(target.spec().vocabulary) {
    check_vocabularies(model_, target);
    Placement own;
    own.devices.list = device.empty() ? usual_device(placement.query()) : device;
    own.devices.backend = device.empty() ? placement.devices.backend : "";
    own.timeout_s = placement.timeout_s;
    own.pool_may_shrink = true;
    own.demand.dp = 1;
    // The draft is loaded first, and must leave the memory to a target that takes the longest context it can.
    const int64_t context = placement.demand.context;
    own.demand.context =
        std::min({context > 0 ? context : modest_context, model_.spec().context, target.spec().context});
    if (context == 0) own.demand.pooled_sequences = modest_context / own.demand.context;
    // A busy server leaves no room for draft tokens, so only a few sequences are drafted at a time.
    own.demand.workload = {std::min<int64_t>(placement.demand.workload.users, 4), 1, 1};
    deployment_.emplace(model_, own, Deployment::Prediction::if_needed);
}

std::vector<Draft> Drafter::draft(std::vector<Request> requests) {
    std::vector<Draft> drafts(requests.size());
    for (size_t i = 0; i < requests.size(); ++i) drafts[i].request = requests[i].id;
    const std::scoped_lock lock(mutex_);
    try {
        if (deployment_) ask(std::move(requests), drafts);
    } catch (const std::exception& error) {
        note("answers go on without the draft model, which has failed: {}", error.what());
        deployment_.reset();
    }
    for (Draft& each : drafts) {
        const auto foreign = [&](Token token) { return token >= target_vocabulary_; };
        each.tokens.erase(std::ranges::find_if(each.tokens, foreign), each.tokens.end());
    }
    return drafts;
}

// The draft draws with the request's own seed. Both models then add the same noise to their logits, so
// they agree under sampling nearly as often as their distributions allow.
void Drafter::ask(std::vector<Request> requests, std::vector<Draft>& drafts) {
    Replica& replica = deployment_->replica();
    std::map<RequestId, Draft*> open;
    for (size_t i = 0; i < requests.size(); ++i) {
        Request& request = requests[i];
        if (std::ssize(request.prompt) + request.max_tokens > deployment_->plan().capacity.context ||
            std::ranges::max(request.prompt) >= model_.spec().vocabulary)
            continue;
        request.sampling.constraint = {};
        request.sampling.logprobs = -1;
        request.return_logits = false;
        request.drafting = {};
        // The next round goes on from here, so this snapshot must outrank those of the chat's messages.
        request.boundaries.push_back(std::ssize(request.prompt));
        open[replica.start(std::move(request))] = &drafts[i];
    }
    for (const Stopwatch elapsed; !open.empty() && elapsed.seconds() < longest_round_s;) {
        const std::optional<Json> message = replica.listen(0.1);
        if (!message || message->at("type") != "tokens") continue;
        for (const Output& output : message->at("body").get<std::vector<Output>>()) {
            const auto found = open.find(output.request);
            if (found == open.end()) continue;
            found->second->tokens.push_back(output.token);
            if (output.finish != Finish::not_yet) open.erase(found);
        }
    }
    for (const auto& [id, unfinished] : open) replica.cancel(id);
}

}  // namespace inspan
