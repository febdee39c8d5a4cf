#include "engine/worker/stepper.h"

#include "base/error.h"
#include "engine/host_limits.h"
#include "engine/requests.h"
#include "text/lookup.h"

namespace inspan {
namespace {

SchedulerLimits scheduler_limits(const Plan& plan, const ModelSpec& spec, Bytes cache_bytes) {
    return {.arena_cells = plan.arena_cells(),
            .page_cells = page_cells,
            .batch_tokens = plan.capacity.batch_tokens,
            .outputs = plan.capacity.max_outputs(),
            .stages = plan.pp(),
            .arenas = plan.arenas(),
            .arena_slots = plan.arena_slots(),
            .window = spec.state.window,
            .ring_cells = plan.capacity.ring_cells(spec.state.window),
            .recurrent = spec.state.recurrent,
            .host = host_limits(spec, plan, cache_bytes)};
}

Json as_binary(std::span<const float> values) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
    return Json::binary(std::vector(bytes, bytes + values.size_bytes()));
}

// Log-probabilities come before adjustments, so a draw that is forced reports those of its token.
Draw scoring_draw(Token token, int likeliest) {
    Draw draw;
    draw.rule.logprobs = likeliest;
    draw.adjustments.push_back({token, 1, 1e30F});
    return draw;
}

}  // namespace

struct Stepper::State {
    struct Answer {
        Sampler sampler;
        bool return_logits;
        Drafting drafting;
        bool is_empty = false;  // the one token that is drawn is not wanted
        int prompt_logprobs = -1;
        PromptLogprobs scored;
    };

    void take_drafts(RequestId id, std::vector<Token> tokens) {
        tokens.resize(answers.at(id).sampler.possible(tokens));
        scheduler.set_drafts(id, std::move(tokens));
    }

    // For the last output of a request in a step.
    void seek_drafts(Output& output) {
        const Drafting drafting = answers.at(output.request).drafting;
        const int64_t count = std::min(drafting.tokens, scheduler.room_for_drafts(output.request));
        if (count == 0) return;
        if (!drafting.by_model)
            return take_drafts(output.request, look_up(scheduler.history(output.request), count));
        output.wanted_drafts = count;
        scheduler.hold_for_drafts(output.request);
    }

    std::vector<Draw> draws_for(const Batch& batch) const {
        std::vector<Draw> draws;
        std::optional<Sampler> ahead;  // of a request, as if its draft tokens so far were right
        int64_t end = 0;
        for (size_t i = 0; i < batch.runs.size(); ++i) {
            const Run& run = batch.runs[i];
            end += run.tokens;
            if (!run.wants_logits) continue;
            const Answer& answer = answers.at(run.request);
            if (const auto known = scheduler.history(run.request);
                run.position + run.tokens < std::ssize(known)) {
                draws.push_back(scoring_draw(known[run.position + run.tokens], answer.prompt_logprobs));
                continue;
            }
            if (i > 0 && batch.runs[i - 1].request == run.request && batch.runs[i - 1].wants_logits) {
                if (!ahead) ahead.emplace(answer.sampler);
                ahead->accept(batch.tokens[end - 1]);
            } else {
                ahead.reset();
            }
            draws.emplace_back((ahead ? *ahead : answer.sampler).next()).rule.return_logits =
                answer.return_logits;
        }
        return draws;
    }

    Scheduler scheduler;
    std::map<RequestId, Answer> answers;
    Pieces pieces;
    bool ranks_lack_pieces = false;
};

Stepper::Stepper(const Plan& plan, const ModelSpec& spec, Bytes cache_bytes, Submit submit, Send send)
    : state_(std::make_unique<State>(Scheduler(scheduler_limits(plan, spec, cache_bytes)))),
      submit_(std::move(submit)),
      send_(std::move(send)) {}

Stepper::~Stepper() = default;

bool Stepper::has_steps_in_flight() const {
    return state_->scheduler.has_steps_in_flight();
}

void Stepper::obey(std::string_view type, const Json& body) {
    if (type == "start") {
        auto request = body.get<Request>();
        state_->answers.emplace(request.id, State::Answer{{std::move(request.sampling), request.prompt,
                                                           request.generated, state_->pieces},
                                                          request.return_logits,
                                                          request.drafting,
                                                          request.max_tokens == 0,
                                                          request.prompt_logprobs});
        // An earlier worker's first output had them.
        const bool scores_prompt = request.prompt_logprobs >= 0 && request.generated == 0;
        state_->scheduler.add({request.id, std::move(request.prompt),
                               std::max<int64_t>(request.max_tokens, 1), request.stop_tokens,
                               request.boundaries, scores_prompt});
    } else if (type == "cancel") {
        state_->scheduler.cancel(body.get<RequestId>());
        state_->answers.erase(body.get<RequestId>());
    } else if (type == "drafts") {
        for (Draft& draft : body.get<std::vector<Draft>>()) {
            if (state_->answers.contains(draft.request))
                state_->take_drafts(draft.request, std::move(draft.tokens));
        }
    } else if (type == "usage") {
        send_("usage", state_->scheduler.usage());
    } else if (type == "pieces") {
        state_->pieces = body.get<Pieces>();
        state_->ranks_lack_pieces = true;
    } else {
        throw failure("the worker got a message of the unknown type '{}'", type);
    }
}

void Stepper::issue_steps() {
    while (std::optional<Batch> batch = state_->scheduler.next()) {
        Step step{std::move(*batch)};
        step.transfers = state_->scheduler.take_transfers();
        if (std::exchange(state_->ranks_lack_pieces, false))
            step.pieces = std::make_shared<const Pieces>(state_->pieces);
        step.draws = state_->draws_for(step.batch);
        submit_(std::move(step));
    }
}

void Stepper::complete(const StepResult& result) {
    std::vector<Token> tokens(result.choices.size());
    std::ranges::transform(result.choices, tokens.begin(), &Choice::token);
    std::vector<Output> outputs;
    for (auto [request, token, finish, cached, draw, drafted, scored] : state_->scheduler.complete(tokens)) {
        State::Answer& answer = state_->answers.at(request);
        if (scored) {
            answer.scored.tokens.push_back(result.choices[draw].logprobs);
            continue;
        }
        PromptLogprobs prompt_logprobs = std::exchange(answer.scored, {});
        if (answer.is_empty) {
            outputs.push_back({.request = request,
                               .token = no_token,
                               .finish = Finish::length,
                               .cached = cached,
                               .prompt_logprobs = std::move(prompt_logprobs)});
            state_->answers.erase(request);
            continue;
        }
        Sampler& sampler = answer.sampler;
        sampler.accept(token);
        if (sampler.is_complete()) {
            finish = Finish::stop;
            state_->scheduler.cancel(request);
        }
        if (finish != Finish::not_yet) state_->answers.erase(request);
        const Choice& choice = result.choices[draw];
        outputs.push_back({request, token, finish, as_binary(choice.logits), choice.logprobs, cached, drafted,
                           0, std::move(prompt_logprobs)});
    }
    for (Output& output : outputs) {
        if (!output.drafted && output.finish == Finish::not_yet) state_->seek_drafts(output);
    }
    // The ranks are waiting for the next step, and the front process is not in their way.
    issue_steps();
    if (!outputs.empty()) send_("tokens", outputs);
}

}  // namespace inspan
