// Steps libllama's grammar engine one character at a time, and remembers each step.
#pragma once

#include <array>
#include <memory>
#include <unordered_map>

#include "grammar/characters.h"

struct llama_grammar;
struct llama_grammar_element;

namespace inspan {

// For one thread.
class Automaton {
public:
    // libllama's state: for each way in which the text may go on, what it has still to match.
    using Stack = std::vector<const llama_grammar_element*>;
    using Stacks = std::vector<Stack>;

    struct State {
        // Characters that the engine cannot tell apart here. It ends where the next one begins.
        struct Interval {
            char32_t first;
            State* target = nullptr;  // null until it is known
        };

        std::shared_ptr<const Stacks> stacks;
        bool accepts = false;
        std::vector<Interval> intervals;
        std::array<uint8_t, 128> interval_of_ascii{};

        bool is_dead() const { return stacks->empty(); }
        bool can_go_on() const { return stacks->size() > (accepts ? 1 : 0); }
    };

    // A place in a text, which may be inside a character.
    struct Cursor {
        State* state = nullptr;
        PartialCharacter partial;
    };

    // Throws bad_input as check_gbnf does.
    explicit Automaton(const std::string& grammar);

    const std::shared_ptr<const Stacks>& start() const { return start_; }
    State* state_of(const Stacks& stacks);

    // These throw bad_input when the grammar proves too ambiguous.
    // False if the byte does not fit; the cursor is then meaningless.
    bool step(Cursor& cursor, unsigned char byte) {
        if (byte >= 0x80 || !cursor.partial.is_whole()) return step_beyond_ascii(cursor, byte);
        cursor.state = follow(*cursor.state, cursor.state->interval_of_ascii[byte]);
        return cursor.state != dead_;
    }
    // The state that all these characters lead to, or null if they differ.
    State* common_target(State& state, const Characters& characters);

    // Steps throw once this thread has used that much processor time since the start.
    void set_deadline(double deadline_s) {
        deadline_s_ = deadline_s;
        untimed_work_ = SIZE_MAX / 2;
    }
    size_t remembered_bytes() const { return bytes_; }
    // Ends the life of all States. Stacks stay valid.
    void forget();

private:
    State* follow(State& state, size_t interval) {
        State*& target = state.intervals[interval].target;
        return target != nullptr ? target : target = ask_engine(state, state.intervals[interval].first);
    }
    bool step_beyond_ascii(Cursor& cursor, unsigned char byte);
    State* ask_engine(const State& state, char32_t character);

    struct StacksHash {
        size_t operator()(const Stacks* stacks) const;
    };
    struct StacksEqual {
        bool operator()(const Stacks* left, const Stacks* right) const { return *left == *right; }
    };

    size_t max_depth_;
    std::unique_ptr<llama_grammar, void (*)(llama_grammar*)> engine_;
    std::shared_ptr<const Stacks> start_;
    std::unordered_map<const Stacks*, State, StacksHash, StacksEqual> states_;
    State* dead_ = nullptr;
    size_t bytes_ = 0;
    size_t untimed_work_ = 0;
    double deadline_s_ = 1e30;
};

double thread_time_s();

}  // namespace inspan
