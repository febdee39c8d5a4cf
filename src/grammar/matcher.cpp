#include "grammar/matcher.h"

#include "base/error.h"
#include "base/units.h"

namespace inspan {
namespace {

constexpr size_t kept_constraints = 8;
constexpr size_t max_remembered_bytes = 16 << 20;
// Other requests wait while a grammar works, so it has an allowance of processor time. Tokens and the passing
// of time top that up. All its answers share it, or a request for many would multiply the wait.
constexpr double max_allowance_s = 0.5;
constexpr double allowance_per_token_s = 0.01;
constexpr double allowance_per_second_s = 0.1;

}  // namespace

class CompiledConstraint {
public:
    using Cursor = Automaton::Cursor;

    CompiledConstraint(const TokenIndex& index, Constraint given)
        : constraint(std::move(given)), automaton(constraint.grammar), index_(index) {
        std::array<bool, 256> is_last{};
        for (const std::string& trigger : constraint.triggers)
            is_last[static_cast<unsigned char>(trigger.at(trigger.size() - 1))] = true;
        for (Token token = 0; !constraint.triggers.empty() && token < std::ssize(pieces()); ++token) {
            if (std::ranges::any_of(pieces()[token], [&](unsigned char byte) { return is_last[byte]; }))
                may_trigger_.push_back(token);
        }
    }

    const Pieces& pieces() const { return index_.pieces(); }

    void count_token() { allowance_s_ += allowance_per_token_s; }

    // Charges the processor time of its own life to the allowance.
    class Timer {
    public:
        explicit Timer(CompiledConstraint& owner) : owner_(owner) {
            const double earned_s = allowance_per_second_s * std::exchange(owner.since_top_up_, {}).seconds();
            owner.allowance_s_ = std::min(owner.allowance_s_ + earned_s, max_allowance_s);
            deadline_s_ = thread_time_s() + owner.allowance_s_;
            owner.automaton.set_deadline(deadline_s_);
        }
        Timer(const Timer&) = delete;
        ~Timer() { owner_.allowance_s_ = deadline_s_ - thread_time_s(); }

    private:
        CompiledConstraint& owner_;
        double deadline_s_;
    };

    // No Cursor outlives the next call.
    Cursor cursor_at(const Automaton::Stacks& stacks, PartialCharacter partial = {}) {
        if (automaton.remembered_bytes() + masks_.size() * pieces().size() / 8 > max_remembered_bytes) {
            masks_.clear();
            automaton.forget();
        }
        return {automaton.state_of(stacks), partial};
    }

    bool read(Cursor& cursor, std::string_view text) {
        return std::ranges::all_of(text, [&](char byte) { return automaton.step(cursor, byte); });
    }

    TokenMask allowed(Cursor cursor) {
        if (!cursor.partial.is_whole()) return index_.allowed(automaton, cursor);
        if (const auto found = masks_.find(cursor.state); found != masks_.end()) return found->second;
        TokenMask mask = index_.allowed(automaton, cursor);
        return masks_[cursor.state] = std::move(mask);
    }

    // The start of the trigger that is whole first.
    size_t find_trigger(std::string_view text) const {
        std::pair best{std::string_view::npos, std::string_view::npos};
        for (const std::string& trigger : constraint.triggers) {
            const size_t start = text.find(trigger);
            if (start != std::string_view::npos) best = std::min(best, {start + trigger.size(), start});
        }
        return best.second;
    }

    std::string_view trigger_start(std::string_view text) const {
        const auto begins = [&](std::string_view trigger) { return trigger.starts_with(text); };
        while (!text.empty() && std::ranges::none_of(constraint.triggers, begins)) text.remove_prefix(1);
        return text;
    }

    // The tokens that would complete a trigger, and go on with what the grammar refuses.
    const std::vector<Token>& breakers(const std::string& before) {
        if (const auto found = breakers_.find(before); found != breakers_.end()) return found->second;
        const Cursor first = cursor_at(*automaton.start());
        std::vector<Token> tokens;
        std::string text = before;
        for (const Token token : may_trigger_) {
            const size_t start =
                find_trigger(text.replace(before.size(), std::string::npos, pieces()[token]));
            Cursor cursor = first;
            if (start != std::string::npos && !read(cursor, text.substr(start))) tokens.push_back(token);
        }
        return breakers_[before] = std::move(tokens);
    }

    const Constraint constraint;
    Automaton automaton;

private:
    const TokenIndex& index_;
    std::unordered_map<const Automaton::State*, TokenMask> masks_;
    std::vector<Token> may_trigger_;
    std::unordered_map<std::string, std::vector<Token>> breakers_;
    double allowance_s_ = max_allowance_s;
    Stopwatch since_top_up_;
};

std::shared_ptr<CompiledConstraint> Grammars::compile(Constraint constraint) {
    const auto found =
        std::ranges::find_if(recent_, [&](const auto& each) { return each->constraint == constraint; });
    if (found != recent_.end()) {
        recent_.splice(recent_.begin(), recent_, found);
    } else {
        recent_.push_front(std::make_shared<CompiledConstraint>(index_, std::move(constraint)));
        if (recent_.size() > kept_constraints) recent_.pop_back();
    }
    return recent_.front();
}

GrammarMatcher::GrammarMatcher(Grammars& grammars, Constraint constraint, std::vector<Token> stop_tokens)
    : compiled_(grammars.compile(std::move(constraint))), stop_tokens_(std::move(stop_tokens)) {
    std::erase_if(stop_tokens_,
                  [&](Token token) { return token < 0 || token >= std::ssize(compiled_->pieces()); });
    if (compiled_->constraint.triggers.empty()) stacks_ = compiled_->automaton.start();
}

std::vector<Token> GrammarMatcher::barred() {
    const CompiledConstraint::Timer timer(*compiled_);
    std::vector<Token> tokens = compiled_->breakers(trigger_start_);
    if (compiled_->constraint.needs_trigger)
        tokens.insert(tokens.end(), stop_tokens_.begin(), stop_tokens_.end());
    return tokens;
}

TokenMask GrammarMatcher::allowed() {
    const Automaton::Cursor cursor = compiled_->cursor_at(*stacks_, partial_);
    const CompiledConstraint::Timer timer(*compiled_);
    TokenMask mask = compiled_->allowed(cursor);
    const bool may_end = cursor.state->accepts && partial_.is_whole();
    for (const Token token : stop_tokens_) may_end ? mask.add(token) : mask.remove(token);
    if (std::ranges::all_of(mask.words, [](uint64_t word) { return word == 0; }))
        throw bad_input("no token of this model's vocabulary can continue the answer as its grammar demands");
    return mask;
}

void GrammarMatcher::accept(Token token) {
    if (std::ranges::count(stop_tokens_, token) > 0) return;
    compiled_->count_token();
    std::string text = compiled_->pieces().at(token);
    if (is_free()) {
        text.insert(0, trigger_start_);
        const size_t start = compiled_->find_trigger(text);
        trigger_start_ = compiled_->trigger_start(text);
        if (start == std::string::npos) return;
        text.erase(0, start);
        stacks_ = compiled_->automaton.start();
    }
    Automaton::Cursor cursor = compiled_->cursor_at(*stacks_, partial_);
    const CompiledConstraint::Timer timer(*compiled_);
    if (!compiled_->read(cursor, text)) throw bad_input("the answer has left its grammar");
    stacks_ = cursor.state->stacks;
    partial_ = cursor.partial;
    has_ended_ = !cursor.state->can_go_on();
}

}  // namespace inspan
