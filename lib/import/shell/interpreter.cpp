#include "lib/import/shell/interpreter.h"

#include <fmt/format.h>

#include <utility>

#include "lib/core/errors.h"

namespace optbench::importer::shell {

// An elif or a case's arm counts as a level, so this allows more than the parser does.
class Interpreter::Depth {
 public:
  Depth(Interpreter& owner, const Node& node) : depth_(owner.depth_) {
    if (++depth_ > 4 * kMaxNesting)
      throw InputError(fmt::format("line {}: calls and branches go more than {} deep", node.line,
                                   4 * kMaxNesting));
  }
  Depth(const Depth&) = delete;
  Depth& operator=(const Depth&) = delete;
  ~Depth() { --depth_; }

 private:
  int& depth_;
};

void require_plain_script(std::string_view text) {
  if (text.find_first_of("\x01\x02") != std::string_view::npos)
    throw InputError("it has control characters, so it is not a script");
}

Words Interpreter::launch_of(std::string_view text) {
  run_text(text);
  return launched();
}

void Interpreter::run_text(std::string_view text) {
  constexpr size_t kTreeBytesPerLetter = 64;
  variables_.spend(kTreeBytesPerLetter * (text.size() + sizeof(Node)));
  const Script& script = scripts_.emplace_back(parse_script(text));
  run_in({&script, &script.root});
}

void Interpreter::run_in(Function function) {
  const Script* const caller = std::exchange(script_, function.script);
  run(*function.body);
  script_ = caller;
  if (leaving_ != Leaving::script) leaving_ = Leaving::nothing;
}

void Interpreter::run_apart(const std::function<void()>& work) {
  variables_.take_launch_only(work);
  leaving_ = Leaving::nothing;
}

Truth Interpreter::unknown(const Node& node) {
  return {true, variables_.mark({fmt::format("the command on line {} is not run", node.line), ""})};
}

void Interpreter::branch(const Truth& truth, const std::function<void()>& yes,
                         const std::function<void()>& no) {
  if (truth.unknown_mark.empty()) return truth.holds ? yes() : no();
  const auto goes_on_after = [this](const std::function<void()>& way) {
    return [this, &way] {
      const size_t before = launches_;
      way();
      const Leaving left = std::exchange(leaving_, Leaving::nothing);
      if (left != Leaving::nothing && left != Leaving::script)
        notes.insert(
            "a test that cannot be decided may leave a function or a loop early; it is taken not "
            "to");
      return left != Leaving::script || launches_ > before;
    };
  };
  ++open_branches_;
  variables_.take_either(goes_on_after(yes), goes_on_after(no), truth.unknown_mark);
  --open_branches_;
}

// NOLINTBEGIN(misc-no-recursion): each cycle holds a Depth, which has a limit
Truth Interpreter::run(const Node& node) {
  if (leaving_ != Leaving::nothing) return {};
  const Depth depth(*this, node);
  variables_.spend(sizeof node);
  Truth truth;
  switch (node.kind) {
    case Node::Kind::command:
      return run_command(node);
    case Node::Kind::sequence:
      for (const Node& part : node.parts) truth = run(part);
      break;
    case Node::Kind::subshell:
      run_apart([&] { truth = run(node.parts[0]); });
      break;
    case Node::Kind::chain:
      return run_chain(node);
    case Node::Kind::negation:
      return !run(node.parts[0]);
    case Node::Kind::branches:
      run_branches(node, 0);
      break;
    case Node::Kind::cases:
      run_cases(node, expander_.text(node.words[0]), 0);
      break;
    case Node::Kind::each:
      run_each(node);
      break;
    case Node::Kind::repeat:
      run_repeat(node);
      break;
    case Node::Kind::function:
      functions_[node.words[0]] = {script_, node.parts.data()};
  }
  return truth;
}

Truth Interpreter::run_chain(const Node& node) {
  const auto is_pipe = [&](size_t index) {
    return index < node.words.size() && node.words[index] != "&&" && node.words[index] != "||";
  };
  Truth truth;
  for (size_t start = 0, end = 0; start < node.parts.size(); start = ++end) {
    while (is_pipe(end)) ++end;
    Truth next;
    const auto go = [&] {
      for (size_t index = start; end > start && index <= end; ++index)
        run_apart([&] { run(node.parts[index]); });
      next = end > start ? unknown(node) : run(node.parts[start]);
    };
    const bool needs_success = start == 0 || node.words[start - 1] == "&&";
    branch(needs_success ? truth : !truth, go, [] {});
    truth = needs_success ? both(truth, next) : either(truth, next);
  }
  return truth;
}

void Interpreter::run_branches(const Node& node, size_t index) {
  const Depth depth(*this, node);
  if (index + 1 == node.parts.size()) run(node.parts[index]);
  if (index + 1 >= node.parts.size()) return;
  branch(
      run(node.parts[index]), [&] { run(node.parts[index + 1]); },
      [&] { run_branches(node, index + 2); });
}

void Interpreter::run_cases(const Node& node, const std::string& subject, size_t index) {
  const Depth depth(*this, node);
  if (index == node.parts.size()) return;
  Truth truth{false};
  for (const std::string& pattern : node.parts[index].words)
    truth = either(truth, matches(subject, pattern, expander_, variables_));
  branch(
      truth, [&] { run(node.parts[index]); }, [&] { run_cases(node, subject, index + 1); });
}

// False if the loop ends there.
bool Interpreter::run_turn(const Node& body) {
  run(body);
  const Leaving left = leaving_;
  if (left == Leaving::turn || left == Leaving::loop) leaving_ = Leaving::nothing;
  return left == Leaving::nothing || left == Leaving::turn;
}

// One that goes on after a launch is taken to retry it.
void Interpreter::run_repeat(const Node& node) {
  constexpr int kMostTurns = 1000;
  Truth truth = run(node.parts[0]);
  for (int turn = 0; truth.is(true); ++turn) {
    const size_t before = launches_;
    if (!run_turn(node.parts[1]) || launches_ > before) return;
    truth = turn < kMostTurns ? run(node.parts[0]) : unknown(node);
  }
  branch(
      truth, [&] { run_turn(node.parts[1]); }, [] {});
}

void Interpreter::run_each(const Node& node) {
  const std::string& name = node.words[0];
  const std::string outer = std::exchange(swept_, name);
  for (const std::string& value : words_of(std::span(node.words).subspan(1))) {
    if (has_unknown(value) || value.find_first_of("{*") != std::string::npos) {
      const std::string unknown_mark =
          variables_.mark({fmt::format("line {} loops over what is not known", node.line), name});
      variables_.set(name, Words{unknown_mark});
      branch(
          {true, unknown_mark}, [&] { run_turn(node.parts[0]); }, [] {});
      continue;
    }
    variables_.set(name, Words{value});
    if (!run_turn(node.parts[0])) break;
  }
  swept_ = outer;
}
// NOLINTEND(misc-no-recursion)

}  // namespace optbench::importer::shell
