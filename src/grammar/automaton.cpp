#include "grammar/automaton.h"

#include <algorithm>
#include <ctime>

#include "base/error.h"
#include "base/mix.h"
#include "grammar/gbnf_check.h"

// libllama exports these, but llama.h offers only a sampler around them. That sampler needs the model's file,
// tries every token of a vocabulary in every step, copies the whole grammar to look ahead, and cannot be
// stopped when a grammar explodes. The linker checks the parameters, and grammar_test compares us with that
// sampler.
struct llama_vocab;
struct llama_grammar_element {
    enum Type : int32_t { range_end = 5, further_character = 6 } type;
    uint32_t value;
};
llama_grammar* llama_grammar_init_impl(const llama_vocab* vocabulary, const char* text, const char* root,
                                       bool lazy, const char** patterns, size_t pattern_count,
                                       const int32_t* tokens, size_t token_count);
void llama_grammar_free_impl(llama_grammar* grammar);
inspan::Automaton::Stacks& llama_grammar_get_stacks(llama_grammar* grammar);
void llama_grammar_accept(llama_grammar* grammar, uint32_t character);

namespace inspan {
namespace {

constexpr size_t work_between_clock_readings = 512;

using Intervals = std::vector<Automaton::State::Interval>;

void sort_stacks(Automaton::Stacks& stacks) {
    std::ranges::sort(stacks);
    stacks.erase(std::unique(stacks.begin(), stacks.end()), stacks.end());
}

// A stack has a class of characters at its top, as a run of elements.
Intervals intervals_of(const Automaton::Stacks& stacks) {
    std::vector<char32_t> firsts{0};
    for (const Automaton::Stack& stack : stacks) {
        if (stack.empty()) continue;
        const llama_grammar_element* element = stack.back();
        do {
            if (element->type != llama_grammar_element::range_end) firsts.push_back(element->value);
            if (element[1].type != llama_grammar_element::range_end) firsts.push_back(element->value + 1);
            ++element;
        } while (element->type == llama_grammar_element::range_end ||
                 element->type == llama_grammar_element::further_character);
    }
    std::ranges::sort(firsts);
    Intervals intervals;
    for (const char32_t first : firsts) {
        if (intervals.empty() || intervals.back().first != first) intervals.push_back({first});
    }
    return intervals;
}

size_t interval_of(const Intervals& intervals, char32_t character) {
    return std::ranges::upper_bound(intervals, character, {}, &Intervals::value_type::first) -
           intervals.begin() - 1;
}

}  // namespace

double thread_time_s() {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

Automaton::Automaton(const std::string& grammar)
    : max_depth_(check_gbnf(grammar, "grammar")),
      engine_(llama_grammar_init_impl(nullptr, grammar.c_str(), "root", false, nullptr, 0, nullptr, 0),
              llama_grammar_free_impl) {
    if (!engine_) throw bad_input("grammar: libllama cannot read it");
    Stacks first = llama_grammar_get_stacks(engine_.get());
    sort_stacks(first);
    start_ = std::make_shared<const Stacks>(std::move(first));
    forget();
}

void Automaton::forget() {
    states_.clear();
    bytes_ = 0;
    dead_ = state_of({});
}

size_t Automaton::StacksHash::operator()(const Stacks* stacks) const {
    uint64_t hash = 0;
    for (const Stack& stack : *stacks) {
        for (const llama_grammar_element* element : stack)
            hash = hash * 1'000'003 + reinterpret_cast<uintptr_t>(element);
        hash = mix_bits(hash + 1);
    }
    return hash;
}

Automaton::State* Automaton::state_of(const Stacks& stacks) {
    if (const auto found = states_.find(&stacks); found != states_.end()) return &found->second;
    State state{std::make_shared<const Stacks>(stacks), !stacks.empty() && stacks[0].empty(),
                intervals_of(stacks)};
    for (size_t character = 0, interval = 0; character < state.interval_of_ascii.size(); ++character) {
        if (interval + 1 < state.intervals.size() && state.intervals[interval + 1].first == character)
            ++interval;
        state.interval_of_ascii[character] = static_cast<uint8_t>(interval);
    }
    bytes_ += 2 * sizeof(State) + state.intervals.size() * sizeof(State::Interval);
    for (const Stack& stack : stacks) bytes_ += 2 * sizeof(Stack) + stack.size() * sizeof(uintptr_t);
    const Stacks* key = state.stacks.get();
    return &states_.emplace(key, std::move(state)).first->second;
}

// One stack at a time, because the engine compares each new stack with all the others.
Automaton::State* Automaton::ask_engine(const State& state, char32_t character) {
    Stacks& held = llama_grammar_get_stacks(engine_.get());
    Stacks next;
    for (const Stack& stack : *state.stacks) {
        if (untimed_work_ > work_between_clock_readings) {
            untimed_work_ = 0;
            if (thread_time_s() > deadline_s_)
                throw bad_input("the grammar is too ambiguous: following it takes too long");
        }
        held.assign(1, stack);
        llama_grammar_accept(engine_.get(), character);
        untimed_work_ += 1 + 8 * held.size();
        for (Stack& made : held) {
            if (made.size() <= max_depth_) next.push_back(std::move(made));
        }
        if (next.size() > 2 * max_grammar_ways || &stack == &state.stacks->back()) {
            sort_stacks(next);
            if (next.size() > max_grammar_ways)
                throw bad_input("the grammar is too ambiguous: a text can be read in over {} ways",
                                max_grammar_ways);
        }
    }
    return state_of(next);
}

bool Automaton::step_beyond_ascii(Cursor& cursor, unsigned char byte) {
    if (!cursor.partial.add(byte)) return false;
    State& state = *cursor.state;
    const auto [first, last] = cursor.partial.range();
    for (size_t i = interval_of(state.intervals, first);
         i < state.intervals.size() && state.intervals[i].first <= last; ++i) {
        State* target = follow(state, i);
        if (target == dead_) continue;
        if (cursor.partial.is_whole()) cursor.state = target;
        return true;
    }
    return false;
}

Automaton::State* Automaton::common_target(State& state, const Characters& characters) {
    State* common = nullptr;
    for (const auto& [first, last] : characters) {
        for (size_t i = interval_of(state.intervals, first), end = interval_of(state.intervals, last);
             i <= end; ++i) {
            State* target = follow(state, i);
            if (common != nullptr && target != common) return nullptr;
            common = target;
        }
    }
    return common;
}

}  // namespace inspan
