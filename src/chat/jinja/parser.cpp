#include "chat/jinja/parser.h"

#include <algorithm>

#include "base/strings.h"
#include "chat/jinja/lexer.h"

namespace inspan::jinja {
namespace {

using Kind = Node::Kind;
using Words = std::initializer_list<std::string_view>;

template <class... Nodes>
std::vector<Node> nodes(Nodes... each) {
    std::vector<Node> all;
    (all.push_back(std::move(each)), ...);
    return all;
}

// A lone `loop` may be passed on, and then any of its fields be read.
bool reads_of_loop(const Node& node, const Value& field) {
    const auto is_loop = [](const Node& each) { return each.kind == Kind::variable && each.name == "loop"; };
    if (node.kind == Kind::item && is_loop(node.children[0]) && node.children[1].kind == Kind::constant)
        return node.children[1].constant == field;
    return is_loop(node) ||
           std::ranges::any_of(node.children, [&](const Node& child) { return reads_of_loop(child, field); });
}

class Parser {
public:
    explicit Parser(std::string_view source) : lexemes_(lex(source)) {}

    Node run() && { return statements({}); }

private:
    const Lexeme& peek(size_t ahead = 0) const {
        return lexemes_[std::min(next_ + ahead, lexemes_.size() - 1)];
    }

    bool sees(Words words, size_t ahead = 0) const {
        const Lexeme& lexeme = peek(ahead);
        return (lexeme.kind == Lexeme::Kind::name || lexeme.kind == Lexeme::Kind::symbol) &&
               std::ranges::count(words, lexeme.text) > 0;
    }

    bool accept(std::string_view word) {
        if (!sees({word})) return false;
        ++next_;
        return true;
    }

    Error unexpected(std::string_view wanted) const {
        return bad_input("line {}: expected {}, found '{:.40}'", peek().line, wanted, peek().text);
    }

    void expect(std::string_view word) {
        if (!accept(word)) throw unexpected(fmt::format("'{}'", word));
    }

    std::string take(Lexeme::Kind kind, std::string_view wanted) {
        if (peek().kind != kind) throw unexpected(wanted);
        return lexemes_[next_++].text;
    }

    std::string name() { return take(Lexeme::Kind::name, "a name"); }
    void close() { take(Lexeme::Kind::close, "the end of the tag"); }

    void check_depth(int depth) const {
        if (depth > max_syntax_depth)
            throw bad_input("line {}: nested deeper than the limit of {}", peek().line, max_syntax_depth);
    }

    Node make(Kind kind, std::string text, std::vector<Node> children = {}) const {
        Node node{kind, std::move(text), std::move(children), {}, peek().line};
        for (const Node& child : node.children) node.depth = std::max(node.depth, child.depth + 1);
        check_depth(node.depth);
        return node;
    }

    static Node constant(Value value) { return {Kind::constant, "", {}, std::move(value)}; }

    // Every rule that can reach itself goes through this.
    Node nested(Node (Parser::*rule)()) {
        check_depth(++nesting_);
        Node node = (this->*rule)();
        --nesting_;
        return node;
    }

    // Up to a tag that opens with one of `enders`, which is then the next lexeme.
    Node statements(Words enders) {
        std::vector<Node> body;
        while (peek().kind != Lexeme::Kind::end) {
            const Lexeme& lexeme = lexemes_[next_++];
            if (lexeme.kind == Lexeme::Kind::text) {
                body.push_back(make(Kind::output, "", nodes(constant(lexeme.text))));
                continue;
            }
            if (lexeme.kind == Lexeme::Kind::open_statement && sees(enders))
                return make(Kind::sequence, "", std::move(body));
            body.push_back(lexeme.kind == Lexeme::Kind::open_output
                               ? make(Kind::output, "", nodes(tuple(&Parser::expression)))
                               : nested(&Parser::statement));
            close();
        }
        if (enders.size() > 0) throw unexpected(*std::rbegin(enders));
        return make(Kind::sequence, "", std::move(body));
    }

    Node block_until(std::string_view ender) {
        close();
        Node body = statements({ender});
        expect(ender);
        return body;
    }

    Node statement() {
        if (accept("if")) return branch();
        if (accept("for")) return loop();
        if (accept("set")) return assignment();
        if (accept("macro")) return macro();
        if (accept("filter")) return filter_block();
        if (accept("generation")) return block_until("endgeneration");
        if (sees({"break", "continue"})) return make(Kind::jump, name());
        throw unexpected("if, for, set or macro");
    }

    Node branch() {
        Node condition = expression();
        close();
        Node then = statements({"elif", "else", "endif"});
        const std::string word = name();
        Node otherwise = word == "elif"   ? nested(&Parser::branch)
                         : word == "else" ? block_until("endif")
                                          : make(Kind::sequence, "");
        return make(Kind::conditional, "",
                    nodes(std::move(condition), std::move(then), std::move(otherwise)));
    }

    Node loop() {
        Node targets = tuple(&Parser::primary);
        expect("in");
        Node iterable = disjunction();
        Node condition = accept("if") ? expression() : constant(true);
        close();
        Node body = statements({"else", "endfor"});
        Node otherwise = name() == "else" ? block_until("endfor") : make(Kind::sequence, "");
        List fields;
        for (const char* field : {"index0", "index", "revindex0", "revindex", "first", "last", "length",
                                  "previtem", "nextitem"}) {
            if (reads_of_loop(body, field)) fields.emplace_back(field);
        }
        Node node = make(Kind::loop, "",
                         nodes(std::move(targets), std::move(iterable), std::move(condition), std::move(body),
                               std::move(otherwise)));
        node.constant = std::move(fields);
        return node;
    }

    Node assignment() {
        Node target = tuple(&Parser::postfix);
        Node value = accept("=") ? tuple(&Parser::expression) : block_until("endset");
        return make(Kind::assignment, "", nodes(std::move(target), std::move(value)));
    }

    Node filter_block() {
        Node filters = constant({});
        do {
            std::string title = name();
            std::vector<Node> children = nodes(std::move(filters));
            filters = make(Kind::filter, std::move(title),
                           sees({"("}) ? arguments(std::move(children)) : std::move(children));
        } while (accept("|"));
        Node* subject = &filters;
        while (subject->kind == Kind::filter) subject = &subject->children.front();
        *subject = block_until("endfilter");
        filters.depth += subject->depth;
        return make(Kind::output, "", nodes(std::move(filters)));
    }

    Node macro() {
        std::string title = name();
        std::vector<Node> children = arguments(nodes(constant({})));
        children.front() = block_until("endmacro");
        return make(Kind::macro, std::move(title), std::move(children));
    }

    Node tuple(Node (Parser::*rule)()) {
        std::vector<Node> items = nodes((this->*rule)());
        if (!sees({","})) return std::move(items.front());
        while (accept(",") && !sees({")"})) items.push_back((this->*rule)());
        return make(Kind::list, "", std::move(items));
    }

    Node expression() { return nested(&Parser::conditional); }

    Node conditional() {
        Node then = disjunction();
        if (!accept("if")) return then;
        Node condition = disjunction();
        Node otherwise = accept("else") ? expression() : constant({});
        return make(Kind::conditional, "",
                    nodes(std::move(condition), std::move(then), std::move(otherwise)));
    }

    Node chain(Words operators, Node (Parser::*operand)()) {
        Node left = (this->*operand)();
        while (sees(operators)) {
            std::string symbol = lexemes_[next_++].text;
            left = make(Kind::binary, std::move(symbol), nodes(std::move(left), (this->*operand)()));
        }
        return left;
    }

    Node disjunction() { return chain({"or"}, &Parser::conjunction); }
    Node conjunction() { return chain({"and"}, &Parser::negation); }
    Node negation() {
        return accept("not") ? make(Kind::negation, "", nodes(nested(&Parser::negation))) : comparison();
    }
    Node sum() { return chain({"+", "-"}, &Parser::concatenation); }
    Node concatenation() { return chain({"~"}, &Parser::product); }
    Node product() { return chain({"*", "/", "//", "%"}, &Parser::filtered); }

    // a < b < c means a < b and b < c.
    Node comparison() {
        Node left = sum();
        std::optional<Node> result;
        while (sees({"==", "!=", "<", "<=", ">", ">=", "in"}) || (sees({"not"}) && sees({"in"}, 1))) {
            const bool negated = accept("not");
            std::string symbol = lexemes_[next_++].text;
            Node right = sum();
            const bool continues = sees({"==", "!=", "<", "<=", ">", ">="});
            if (continues && right.depth > 4)
                throw unexpected("parentheses around this chain of comparisons");
            Node next_left = continues ? right : constant({});
            Node link = make(Kind::binary, std::move(symbol),
                             nodes(std::exchange(left, std::move(next_left)), std::move(right)));
            if (negated) link = make(Kind::negation, "", nodes(std::move(link)));
            result = result ? make(Kind::binary, "and", nodes(std::move(*result), std::move(link)))
                            : std::move(link);
            if (!continues) break;
        }
        return result ? std::move(*result) : std::move(left);
    }

    Node signed_operand() {
        if (!sees({"-", "+"})) return postfix();
        std::string symbol = lexemes_[next_++].text;
        return make(Kind::binary, std::move(symbol),
                    nodes(constant(int64_t{0}), nested(&Parser::signed_operand)));
    }

    Node filtered() {
        Node subject = signed_operand();
        while (sees({"|", "is"})) {
            const bool is_test = lexemes_[next_++].text == "is";
            const bool negated = is_test && accept("not");
            std::string title = name();
            std::vector<Node> children = nodes(std::move(subject));
            const bool bare_argument =
                peek().kind == Lexeme::Kind::number || peek().kind == Lexeme::Kind::string || sees({"["}) ||
                (peek().kind == Lexeme::Kind::name && !sees({"else", "or", "and", "if", "is", "in", "not"}));
            if (sees({"("})) {
                children = arguments(std::move(children));
            } else if (is_test && bare_argument) {
                children.push_back(postfix());
            }
            subject = make(is_test ? Kind::test : Kind::filter, std::move(title), std::move(children));
            if (negated) subject = make(Kind::negation, "", nodes(std::move(subject)));
        }
        return subject;
    }

    std::vector<Node> arguments(std::vector<Node> before) {
        expect("(");
        while (!accept(")")) {
            if (peek().kind == Lexeme::Kind::name && sees({"="}, 1)) {
                std::string key = name();
                expect("=");
                before.push_back(make(Kind::keyword, std::move(key), nodes(expression())));
            } else if (sees({"*", "**"})) {
                std::string stars = lexemes_[next_++].text;
                before.push_back(make(Kind::spread, std::move(stars), nodes(expression())));
            } else {
                before.push_back(expression());
            }
            if (!sees({")"})) expect(",");
        }
        return before;
    }

    Node postfix() {
        Node object = primary();
        while (sees({".", "["})) {
            if (accept("[")) {
                object = subscript(std::move(object));
                continue;
            }
            expect(".");
            Node key = peek().kind == Lexeme::Kind::number ? primary() : constant(name());
            object = sees({"("})
                         ? make(Kind::method, key.constant.str().bytes(), arguments(nodes(std::move(object))))
                         : make(Kind::item, "", nodes(std::move(object), std::move(key)));
        }
        return object;
    }

    Node subscript(Node object) {
        std::vector<Node> children = nodes(std::move(object));
        do {
            children.push_back(sees({":", "]"}) ? constant(None{}) : expression());
        } while (children.size() < 4 && accept(":"));
        expect("]");
        if (children.size() == 2) return make(Kind::item, "", std::move(children));
        children.resize(4, constant(None{}));
        return make(Kind::slice, "", std::move(children));
    }

    Node collection(Kind kind, std::string_view closer) {
        std::vector<Node> items;
        while (!accept(closer)) {
            items.push_back(expression());
            if (kind == Kind::dict) {
                expect(":");
                items.push_back(expression());
            }
            if (!sees({closer})) expect(",");
        }
        return make(kind, "", std::move(items));
    }

    Node primary() {
        if (accept("[")) return collection(Kind::list, "]");
        if (accept("{")) return collection(Kind::dict, "}");
        if (accept("(")) {
            Node inner = sees({")"}) ? make(Kind::list, "") : tuple(&Parser::expression);
            expect(")");
            return inner;
        }
        if (peek().kind == Lexeme::Kind::number) {
            const std::string& digits = lexemes_[next_++].text;
            const std::optional<int64_t> whole = parse_integer(digits);
            return whole ? constant(*whole) : constant(parse_number(digits).value_or(0));
        }
        if (peek().kind == Lexeme::Kind::string) {
            std::string text;
            while (peek().kind == Lexeme::Kind::string) text += lexemes_[next_++].text;
            return constant(text);
        }
        std::string word = take(Lexeme::Kind::name, "a value");
        if (word == "true" || word == "True") return constant(true);
        if (word == "false" || word == "False") return constant(false);
        if (word == "none" || word == "None") return constant(None{});
        return sees({"("}) ? make(Kind::call, std::move(word), arguments({}))
                           : make(Kind::variable, std::move(word));
    }

    std::vector<Lexeme> lexemes_;
    size_t next_ = 0;
    int nesting_ = 0;
};

}  // namespace

Node parse(std::string_view source) {
    if (source.size() > mebibyte) throw bad_input("it is larger than the limit of 1 MiB");
    return Parser(source).run();
}

}  // namespace inspan::jinja
