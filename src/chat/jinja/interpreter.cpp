#include "chat/jinja/interpreter.h"

#include <map>
#include <span>

#include "chat/jinja/builtins.h"

namespace inspan::jinja {
namespace {

using Kind = Node::Kind;

struct Scope {
    const Scope* outer = nullptr;
    mutable std::map<std::string, Value, std::less<>> variables;  // `append` changes one from an inner scope

    Value* place_of(std::string_view name) const {
        if (const auto found = variables.find(name); found != variables.end()) return &found->second;
        return outer != nullptr ? outer->place_of(name) : nullptr;
    }

    Value find(std::string_view name) const {
        if (const Value* value = place_of(name)) return *value;
        // Templates ask whether a function is defined before they call it.
        return is_function(name) ? Value(Macro{nullptr}) : Value();
    }
};

enum class Flow { onward, next_item, leave_loop };

Value loop_field(std::string_view name, const List& items, int64_t index) {
    const int64_t size = std::ssize(items);
    if (name == "index0") return index;
    if (name == "index") return index + 1;
    if (name == "revindex0") return size - index - 1;
    if (name == "revindex") return size - index;
    if (name == "first") return index == 0;
    if (name == "last") return index + 1 == size;
    if (name == "length") return size;
    const int64_t neighbour = name == "previtem" ? index - 1 : index + 1;
    return neighbour >= 0 && neighbour < size ? items[neighbour] : Value();
}

Value printed(const Value& value) {
    return value.as<MarkedText>() != nullptr ? value : value.str();
}

class Interpreter {
public:
    MarkedText run(const Node& root, const Dict& variables) {
        for (const auto& [name, value] : variables) globals_.variables[name.text()] = value;
        try {
            return capture(root, globals_);
        } catch (const Error& error) {
            throw bad_input("line {}: {}", line_, error.what());
        }
    }

private:
    // Counts recursion, which only macros can make endless.
    struct Visit {
        Visit(Interpreter& interpreter, const Node& node) : depth(interpreter.depth_) {
            if (node.line > 0) interpreter.line_ = node.line;
            if (++depth > 3 * max_syntax_depth) throw bad_input("macros call each other too deeply");
            Budget::check_time();
        }
        ~Visit() { --depth; }
        int& depth;
    };

    MarkedText capture(const Node& body, Scope& scope) {
        MarkedText text;
        execute(body, scope, text);
        return text;
    }

    Flow execute(const Node& node, Scope& scope, MarkedText& text) {
        const Visit visit(*this, node);
        switch (node.kind) {
            case Kind::sequence:
                for (const Node& child : node.children) {
                    if (const Flow flow = execute(child, scope, text); flow != Flow::onward) return flow;
                }
                break;
            case Kind::conditional:
                return execute(node.children[evaluate(node.children[0], scope).truthy() ? 1 : 2], scope,
                               text);
            case Kind::jump: return node.name == "break" ? Flow::leave_loop : Flow::next_item;
            case Kind::loop: loop(node, scope, text); break;
            case Kind::assignment: assign(node.children[0], evaluate(node.children[1], scope), scope); break;
            case Kind::macro: scope.variables[node.name] = Macro{&node}; break;
            default: {
                const Value output = printed(evaluate(node.children[0], scope));
                // Each macro that is under way holds a text of its own.
                Budget::hold(std::ssize(output.text()));
                append(text, output.marked());
            }
        }
        return Flow::onward;
    }

    void assign(const Node& target, const Value& value, Scope& scope) {
        if (target.kind == Kind::variable) {
            scope.variables[target.name] = value;
        } else if (target.kind == Kind::list) {
            const List parts = value.items();
            if (parts.size() != target.children.size())
                throw bad_input("cannot unpack {} values into {}", parts.size(), target.children.size());
            for (size_t i = 0; i < parts.size(); ++i) assign(target.children[i], parts[i], scope);
        } else {
            set_field(target, value, scope);
        }
    }

    void set_field(const Node& target, const Value& value, const Scope& scope) {
        const Value object = target.kind == Kind::item ? evaluate(target.children[0], scope) : Value();
        if (object.as<Namespace>() == nullptr || value.as<Namespace>() != nullptr ||
            target.children[1].kind != Kind::constant) {
            throw bad_input("only names, and the fields of a namespace, can be set");
        }
        set_entry(*object.as<Namespace>()->fields, target.children[1].constant, value);
    }

    Value loop_items(const Node& loop, const Scope& scope) {
        Value all = evaluate(loop.children[1], scope);
        if (all.as<List>() == nullptr) all = all.items();
        if (loop.children[2].constant.truthy()) return all;
        List items;
        for (const Value& item : *all.as<List>()) {
            Scope trial{&scope};
            assign(loop.children[0], item, trial);
            if (evaluate(loop.children[2], trial).truthy()) items.push_back(item);
        }
        return items;
    }

    // What a pass sets is gone by the next one.
    void loop(const Node& node, Scope& scope, MarkedText& text) {
        const Value chosen = loop_items(node, scope);
        const List& items = *chosen.as<List>();
        for (int64_t i = 0; i < std::ssize(items); ++i) {
            Scope pass{&scope};
            Dict fields;
            for (const Value& name : *node.constant.as<List>())
                fields.emplace_back(name, loop_field(name.text(), items, i));
            if (!fields.empty()) pass.variables["loop"] = std::move(fields);
            assign(node.children[0], items[i], pass);
            if (execute(node.children[3], pass, text) == Flow::leave_loop) break;
        }
        if (items.empty()) execute(node.children[4], scope, text);
    }

    Arguments arguments(std::span<const Node> nodes, const Scope& scope) {
        Arguments result;
        for (const Node& node : nodes) {
            if (node.kind == Kind::keyword) {
                result.named.emplace_back(node.name, evaluate(node.children[0], scope));
            } else if (node.kind == Kind::spread) {
                const Value all = evaluate(node.children[0], scope);
                for (const Value& item : all.items()) {
                    node.name == "*" ? result.positional.push_back(item)
                                     : set_entry(result.named, item, all.at(item));
                }
            } else {
                result.positional.push_back(evaluate(node, scope));
            }
        }
        return result;
    }

    Value call(const Node& node, const Scope& scope) {
        const Arguments given = arguments(node.children, scope);
        const Value callee = scope.find(node.name);
        const Node* macro = callee.as<Macro>() != nullptr ? callee.as<Macro>()->definition : nullptr;
        if (macro == nullptr) return apply_function(node.name, given);
        Scope inner{&globals_};
        Dict unnamed = given.named;
        for (size_t i = 1; i < macro->children.size(); ++i) {
            const Node& parameter = macro->children[i];
            const Value value = given.get(i - 1, parameter.name.c_str());
            inner.variables[parameter.name] = !value.is_defined() && parameter.kind == Kind::keyword
                                                  ? evaluate(parameter.children[0], inner)
                                                  : value;
            std::erase_if(unnamed, [&](const auto& entry) { return entry.first.text() == parameter.name; });
        }
        const size_t taken = std::min(macro->children.size() - 1, given.positional.size());
        inner.variables.emplace("varargs", List(given.positional.begin() + taken, given.positional.end()));
        inner.variables.emplace("kwargs", std::move(unnamed));
        return capture(macro->children[0], inner);
    }

    // The object is a variable, or a field of a namespace.
    Value mutate(const Node& node, const Scope& scope) {
        const Node& target = node.children[0];
        const Arguments given = arguments(std::span(node.children).subspan(1), scope);
        Value object = evaluate(target, scope);
        Value result = apply_mutation(node.name, object, given);
        if (target.kind == Kind::variable) {
            *scope.place_of(target.name) = object;
        } else {
            set_field(target, object, scope);
        }
        return result;
    }

    Value evaluate(const Node& node, const Scope& scope) {
        const Visit visit(*this, node);
        const auto child = [&](size_t index) { return evaluate(node.children[index], scope); };
        const auto rest = [&] { return arguments(std::span(node.children).subspan(1), scope); };
        switch (node.kind) {
            case Kind::variable: return scope.find(node.name);
            case Kind::list: return arguments(node.children, scope).positional;
            case Kind::item: return child(0).at(child(1));
            case Kind::slice: return apply_slice(child(0), child(1), child(2), child(3));
            case Kind::call: return call(node, scope);
            case Kind::method:
                return is_mutation(node.name) ? mutate(node, scope)
                                              : apply_method(node.name, child(0), rest());
            case Kind::filter: return apply_filter(node.name, child(0), rest());
            case Kind::test: return apply_test(node.name, child(0), rest());
            case Kind::negation: return !child(0).truthy();
            case Kind::conditional: return child(child(0).truthy() ? 1 : 2);
            case Kind::binary: {
                Value left = child(0);
                if (node.name == "and" || node.name == "or")
                    return left.truthy() == (node.name == "or") ? left : child(1);
                return apply_operator(node.name, left, child(1));
            }
            case Kind::dict: {
                Dict entries;
                for (size_t i = 0; i < node.children.size(); i += 2)
                    set_entry(entries, child(i), child(i + 1));
                return entries;
            }
            case Kind::sequence: {
                Scope inner{&scope};
                return capture(node, inner);
            }
            default: return node.constant;
        }
    }

    Scope globals_;
    int depth_ = 0;
    int line_ = 1;
};

}  // namespace

MarkedText render(const Node& root, const Dict& variables, double seconds) {
    const Budget budget(seconds);
    return Interpreter().run(root, variables);
}

}  // namespace inspan::jinja
