#include "lib/import/shell/syntax.h"

#include <fmt/format.h>

#include <set>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/import/shell/tokens.h"

namespace optbench::importer::shell {
namespace {

using Kind = Node::Kind;

class ScriptParser {
 public:
  explicit ScriptParser(std::string_view text) : tokens_(text) {}

  Script parse() && {
    Node root = sequence();
    if (!next().text.empty()) fail("the end");
    return {std::move(root), std::move(tokens_.documents)};
  }

 private:
  const Token& next() const { return tokens_.peek(); }

  [[noreturn]] void fail(std::string_view wanted) const {
    throw InputError(fmt::format("line {}: expected {}, not {}", next().line, wanted,
                                 next().text.empty() ? "the end" : quote(next().text)));
  }

  bool takes(std::string_view text) {
    if (next().text != text) return false;
    tokens_.take();
    return true;
  }

  void expect(std::string_view text) {
    if (!takes(text)) fail(quote(text));
  }

  std::string word() {
    if (next().is_operator) fail("a word");
    return tokens_.take().text;
  }

  void skip_separators() {
    while (next().is("\n") || next().is(";") || next().is("&")) tokens_.take();
  }

  bool ends_sequence() const {
    static const std::set<std::string> enders{"",     ")",  "}",    ";;", ";&",   ";;&", "then",
                                              "elif", "fi", "else", "do", "done", "esac"};
    return enders.contains(next().text);
  }

  // NOLINTBEGIN(misc-no-recursion): each cycle goes through `command`, which limits the depth
  Node sequence() {
    Node node{Kind::sequence, next().line};
    for (skip_separators(); !ends_sequence(); skip_separators()) node.parts.push_back(chain());
    return node;
  }

  Node sequence_until(std::string_view ender) {
    Node node = sequence();
    expect(ender);
    return node;
  }

  Node chain() {
    Node node{Kind::chain, next().line};
    node.parts.push_back(command());
    while (next().is("&&") || next().is("||") || next().is("|") || next().is("|&")) {
      node.words.push_back(tokens_.take().text);
      while (takes("\n")) continue;
      node.parts.push_back(command());
    }
    if (node.words.empty()) return std::move(node.parts.front());
    return node;
  }

  Node command() {
    if (++depth_ > kMaxNesting)
      throw InputError(fmt::format("line {}: nested more than {} deep", next().line, kMaxNesting));
    const size_t line = next().line;
    Node node = any_command();
    node.line = line;
    while (takes_redirection(node)) continue;
    --depth_;
    return node;
  }

  static Node holding(Kind kind, Node part) {
    Node node{kind};
    node.parts.push_back(std::move(part));
    return node;
  }

  Node any_command() {
    if (takes("!")) return holding(Kind::negation, command());
    if (takes("(")) return holding(Kind::subshell, sequence_until(")"));
    if (takes("{")) return sequence_until("}");
    if (takes("if")) return branches();
    if (takes("case")) return cases();
    if (takes("for") || takes("select")) return each();
    if (takes("function")) return function(word());
    if (next().is_word("while") || next().is_word("until")) return repeat();
    return next().is_word("[[") ? test() : simple();
  }

  Node branches() {
    Node node{Kind::branches};
    do {
      node.parts.push_back(sequence_until("then"));
      node.parts.push_back(sequence());
    } while (takes("elif"));
    if (takes("else")) node.parts.push_back(sequence());
    expect("fi");
    return node;
  }

  Node cases() {
    Node node{Kind::cases, 0, {word()}};
    skip_separators();
    expect("in");
    for (skip_separators(); !takes("esac"); skip_separators()) {
      takes("(");
      std::vector<std::string> patterns{word()};
      while (takes("|")) patterns.push_back(word());
      expect(")");
      node.parts.emplace_back(sequence()).words = std::move(patterns);
      if (!takes(";;") && !next().is_word("esac")) fail("';;' (falling through is not followed)");
    }
    return node;
  }

  Node each() {
    Node node{Kind::each, 0, {word()}};
    skip_separators();
    if (!takes("in")) node.words.emplace_back(node.words[0].starts_with("((") ? "*" : "$@");
    while (!next().is_operator && !next().is_word("do")) node.words.push_back(word());
    skip_separators();
    expect("do");
    node.parts.push_back(sequence_until("done"));
    return node;
  }

  Node repeat() {
    const bool is_until = word() == "until";
    Node condition = sequence_until("do");
    Node node = holding(Kind::repeat, is_until ? holding(Kind::negation, std::move(condition))
                                               : std::move(condition));
    node.parts.push_back(sequence_until("done"));
    return node;
  }

  Node function(const std::string& name) {
    if (takes("(")) expect(")");
    skip_separators();
    Node node = holding(Kind::function, command());
    node.words = {name};
    return node;
  }

  // Within [[ ]], operators are words.
  Node test() {
    Node node{Kind::command};
    while (node.words.empty() || node.words.back() != "]]") {
      if (next().text.empty()) fail("']]'");
      if (!takes("\n")) node.words.push_back(tokens_.take().text);
    }
    return node;
  }

  Node simple() {
    Node node{Kind::command};
    bool is_empty = true;
    for (; !next().is_operator || takes_redirection(node); is_empty = false) {
      if (!next().is_operator) node.words.push_back(word());
    }
    if (is_empty) fail("a command");
    if (node.words.size() == 1 && next().is("(")) return function(node.words[0]);
    return node;
  }
  // NOLINTEND(misc-no-recursion)

  bool takes_redirection(Node& node) {
    if (!next().is_operator || next().text.find_first_of("<>") == std::string::npos) return false;
    const Token symbol = tokens_.take();
    if (symbol.is("<<") || symbol.is("<<-")) node.document = tokens_.expect_document();
    word();
    return true;
  }

  Tokens tokens_;
  int depth_ = 0;
};

}  // namespace

Script parse_script(std::string_view text) { return ScriptParser(text).parse(); }

}  // namespace optbench::importer::shell
