// Chooses the next token. A draw depends only on the logits, the settings and the tokens so far, so
// it can be repeated on any rank, or after a restart.
//
// Each token gets Gumbel noise from the seed, the position and its own id, and the highest sum wins.
// That draws from the softmax exactly. Unlike a walk along cumulative probabilities, it lets each rank
// reduce its logits to one candidate, and rounding changes the result only in a near tie.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "base/batch.h"
#include "base/json.h"
#include "base/range.h"
#include "grammar/constraint.h"
#include "text/json_prefix.h"

namespace inspan {

struct TokenLogit {
    Token token;
    float logit;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TokenLogit, token, logit)

// The bytes of each token. Those that end an answer have none.
using Pieces = std::vector<std::string>;

enum class Format { text, json, json_after_reasoning };

struct Sampling {
    float temperature = 0.7F;  // 0 always takes the likeliest token
    int top_k = 40;            // 0 keeps all
    float top_p = 0.95F;
    float min_p = 0.05F;
    float repeat_penalty = 1;     // for the last 64 tokens, the prompt's too
    float frequency_penalty = 0;  // these two for the whole answer
    float presence_penalty = 0;
    uint64_t seed = 0;
    std::vector<TokenLogit> bias;
    Format format = Format::text;
    int logprobs = -1;  // how many of the likeliest tokens to report beside the chosen one; -1 for no report
    Constraint constraint;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Sampling, temperature, top_k, top_p, min_p, repeat_penalty,
                                   frequency_penalty, presence_penalty, seed, bias, format, logprobs, constraint)

struct Choice {
    Token token = 0;
    // Of the model's own distribution, before any setting: the chosen token, and then the likeliest.
    std::vector<TokenLogit> logprobs;
    std::vector<float> logits;
};

// All that the choice of one token needs, apart from the logits and, in JSON mode, the pieces.
struct Draw {
    struct Rule {
        float temperature = 0;
        int top_k = 0;
        float top_p = 1;
        float min_p = 0;
        uint64_t noise = 0;
        int logprobs = -1;
        bool return_logits = false;
        std::optional<JsonPrefix> json;
    };
    struct Adjustment {
        Token token;
        float penalty = 1;
        float offset = 0;
    };

    Rule rule;
    std::vector<Adjustment> adjustments;  // a token's penalty comes before its offsets

    // Whether any token can be drawn, so that the best with its noise is the only candidate.
    bool is_unfiltered() const;
    // One for each token of that part of the vocabulary that has any.
    std::vector<Adjustment> joined_adjustments(Range tokens) const;

    // How many candidates a part of the vocabulary must offer; 0 if the draw needs the whole row.
    int64_t shortlist_size() const;
    // That many, or one for each logit if they are fewer. logits[0] belongs to `first_token`.
    // Throws if a logit is not finite.
    std::vector<TokenLogit> shortlist(std::span<const float> logits, Token first_token,
                                      const Pieces& pieces) const;
    // From the shortlists of all parts.
    Token choose(std::vector<TokenLogit> candidates) const;
    // From a whole row. It gives the same token.
    Choice choose(std::span<const float> logits, const Pieces& pieces) const;
};

// Throws if it is not finite.
void check_logit(float logit);

// Follows one answer, and describes the draw of its next token.
class Sampler {
public:
    // The last `generated` tokens of `history` are the answer so far. `pieces` must outlive this.
    Sampler(Sampling sampling, std::span<const Token> history, int64_t generated, const Pieces& pieces);

    Draw next() const;
    void accept(Token token);
    // How many of these could come next, with a draw after them.
    size_t possible(std::span<const Token> tokens) const;
    // Whether JSON mode has its whole object.
    bool is_complete() const { return json_ && json_->is_complete(); }

private:
    Sampling sampling_;
    const Pieces& pieces_;
    int64_t position_;
    std::deque<Token> recent_;
    std::map<Token, int> uses_;
    std::optional<JsonPrefix> json_;
};

}  // namespace inspan
