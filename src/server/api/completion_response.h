// Writes a generation as OpenAI's JSON, whole or as a stream of events.
#pragma once

#include "server/generation.h"
#include "server/http_server.h"

namespace inspan {

class CompletionResponse {
public:
    // Starts the generation, or throws an ApiError. `table` and `pieces` must outlive this.
    CompletionResponse(CompletionRequest request, RequestTable& table, const Pieces& pieces,
                       const std::string& model);

    // Call one of these, once. Both give up as soon as the client is gone.
    Json collect(const std::function<bool()>& is_gone);
    void stream(const std::function<bool()>& is_gone, const HttpResponse::Write& write);

private:
    using Scored = Generation::Scored;

    // What the choice has gained since it was last described.
    Json describe(size_t index);
    Json chat_logprobs(std::span<const Scored> tokens) const;
    Json text_logprobs(std::span<const Scored> tokens) const;
    Json usage() const;
    Json envelope(Json choices) const;

    const Pieces& pieces_;
    const bool is_chat_;
    const bool streams_;
    const bool includes_usage_;
    const bool wants_logprobs_;
    Json header_;
    Generation generation_;
};

}  // namespace inspan
