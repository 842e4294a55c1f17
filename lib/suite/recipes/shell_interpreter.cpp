#include "lib/suite/recipes/shell_interpreter.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <set>
#include <utility>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/core/user_text.h"
#include "lib/suite/recipes/shell_conditions.h"
#include "lib/suite/recipes/shell_syntax.h"
#include "lib/suite/recipes/shell_tokens.h"

namespace optbench::suite::shell {
namespace {

// It is kept as a variable that no script can name, so that branches merge it like any other.
const char* const kLaunch = "the launch";

class Interpreter {
 public:
  Interpreter(std::filesystem::path folder, Expander& expander, Variables& variables,
              const std::function<bool(const std::string&)>& is_setting, Launch& launch)
      : folder_(std::move(folder)),
        expander_(expander),
        variables_(variables),
        is_setting_(is_setting),
        launch_(launch) {}

  Words launch_of(std::string_view text) {
    run_text(text);
    for (const std::string& note : notes_) launch_.notes.push_back(note);
    return launched();
  }

 private:
  struct Function {
    const Script* script;
    const Node* body;
  };

  void run_text(std::string_view text) {
    variables_.spend(8 * text.size());
    const Script& script = scripts_.emplace_back(parse_script(text));
    run_in({&script, &script.root});
  }

  void run_in(Function function) {
    const Script* const caller = std::exchange(script_, function.script);
    run(*function.body);
    script_ = caller;
    if (leaving_ == Leaving::function) leaving_ = Leaving::nothing;
  }

  Words launched() {
    const auto found = variables_.all().find(kLaunch);
    const std::string text = found == variables_.all().end() ? "" : joined(found->second);
    variables_.spend(text.size());
    return split_at_blanks(text);
  }

  Truth unknown(const Node& node) {
    return {true,
            variables_.mark({fmt::format("the command on line {} is not run", node.line), ""})};
  }

  void branch(const Truth& truth, const std::function<void()>& yes,
              const std::function<void()>& no) {
    if (truth.doubt.empty()) return truth.holds ? yes() : no();
    const auto goes_on_after = [this](const std::function<void()>& way) {
      return [this, &way] {
        const size_t before = launches_;
        way();
        return std::exchange(leaving_, Leaving::nothing) != Leaving::script || launches_ > before;
      };
    };
    ++open_branches_;
    variables_.take_either(goes_on_after(yes), goes_on_after(no), truth.doubt);
    --open_branches_;
  }

  Truth run(const Node& node) {
    if (leaving_ != Leaving::nothing) return {};
    const Depth depth(*this, node);
    variables_.spend(sizeof node);
    Truth truth;
    switch (node.kind) {
      case Node::Kind::command:
        return run_command(node);
      case Node::Kind::sequence:
      case Node::Kind::subshell:
        for (const Node& part : node.parts) truth = run(part);
        return truth;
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
    return {};
  }

  Truth run_chain(const Node& node) {
    Truth truth = run(node.parts[0]);
    for (size_t index = 1; index < node.parts.size(); ++index) {
      const std::string& symbol = node.words[index - 1];
      Truth next;
      const auto go = [&] { next = run(node.parts[index]); };
      if (symbol == "&&" || symbol == "||") {
        branch(symbol == "&&" ? truth : !truth, go, [] {});
        truth = symbol == "&&" ? both(truth, next) : either(truth, next);
      } else {
        go();
        truth = unknown(node);
      }
    }
    return truth;
  }

  void run_branches(const Node& node, size_t index) {
    const Depth depth(*this, node);
    if (index + 1 == node.parts.size()) run(node.parts[index]);
    if (index + 1 >= node.parts.size()) return;
    branch(
        run(node.parts[index]), [&] { run(node.parts[index + 1]); },
        [&] { run_branches(node, index + 2); });
  }

  void run_cases(const Node& node, const std::string& subject, size_t index) {
    const Depth depth(*this, node);
    if (index == node.parts.size()) return;
    Truth truth{false};
    for (const std::string& pattern : node.parts[index].words)
      truth = either(truth, matches(subject, expander_.text(pattern), variables_));
    branch(
        truth, [&] { run(node.parts[index]); }, [&] { run_cases(node, subject, index + 1); });
  }

  // It follows a loop over the script's arguments. One that goes on and on is taken to retry.
  void run_repeat(const Node& node) {
    constexpr int kMostTurns = 100;
    Truth truth = run(node.parts[0]);
    for (int turn = 0; turn < kMostTurns && truth.is(true) && launches_ == 0; ++turn) {
      run(node.parts[1]);
      truth = run(node.parts[0]);
    }
    if (!truth.doubt.empty())
      branch(
          truth, [&] { run(node.parts[1]); }, [] {});
  }

  // A sweep has no one value, so its variable is a doubt.
  void run_each(const Node& node) {
    const std::string& name = node.words[0];
    Words values = words_of({node.words.begin() + 1, node.words.end()});
    if (values.empty()) return;
    if (values.size() > 1 || values[0].find_first_of("{*") != std::string::npos)
      values = {variables_.mark({fmt::format("line {} loops over ${}", node.line, name), name})};
    variables_.set(name, values);
    run(node.parts[0]);
  }

  Words words_of(const Words& raw) {
    Words words;
    for (const std::string& word : raw) {
      for (std::string& part : expander_.words(word)) words.push_back(std::move(part));
    }
    return words;
  }

  bool assigns(const std::string& raw) {
    size_t end = name_length(raw);
    if (end == 0) return false;
    std::string name = raw.substr(0, end);
    if (const size_t close = raw.find(']'); raw[end] == '[' && close < raw.size()) {
      name += fmt::format("[{}]", expander_.text(raw.substr(end + 1, close - end - 1)));
      end = close + 1;
    }
    const bool appends = raw[end] == '+';
    if (raw[end + (appends ? 1 : 0)] != '=') return false;
    const std::string value = raw.substr(end + (appends ? 2 : 1));
    const bool is_array = value.starts_with('(');
    const Words elements =
        is_array ? words_of(split(value.substr(1), kElementMark)) : Words{expander_.text(value)};
    if (!appends) variables_.set(name, std::nullopt);
    variables_.append(name, elements, is_array);
    return true;
  }

  Truth run_command(const Node& node) {
    auto start = node.words.begin();
    while (start != node.words.end() && assigns(*start)) ++start;
    if (start == node.words.end()) return {};
    static const std::set<std::string> declarations{"declare", "export", "local", "readonly",
                                                    "typeset"};
    if (declarations.contains(*start)) {
      std::for_each(start + 1, node.words.end(), [&](const std::string& word) { assigns(word); });
      return {};
    }
    if (*start == "test")
      return test({start + 1, node.words.end()}, node.line, expander_, variables_);
    if ((*start == "[" || *start == "[[") && start + 1 != node.words.end())
      return test({start + 1, node.words.end() - 1}, node.line, expander_, variables_);
    if (start->starts_with("((")) return run_arithmetic(node, *start);
    Words words = words_of({start, node.words.end()});
    if (node.document > 0 && node.document <= script_->documents.size())
      words.push_back(expander_.document(script_->documents[node.document - 1]));
    return words.empty() ? Truth{} : run_words(node, words);
  }

  Truth run_arithmetic(const Node& node, const std::string& raw) {
    const std::string value = expander_.arithmetic(raw);
    if (!is_doubtful(value)) return {value != "0"};
    // It may assign, to the name at its front.
    const std::string_view inside = trimmed(std::string_view(raw).substr(2));
    const std::string_view after = trimmed(inside.substr(name_length(inside)));
    const bool compares = after.starts_with("==") || after.find_first_of("<>!&|)") == 0;
    if (!compares) forget(node, {std::string(inside.substr(0, name_length(inside)))});
    return {true, value};
  }

  void forget(const Node& node, const Words& words) {
    for (const std::string& word : words) {
      const std::string name = word.substr(0, name_length(word));
      if (!name.empty()) variables_.set(name, Words{unknown(node).doubt});
    }
  }

  Truth run_words(const Node& node, const Words& words) {
    const std::string& name = words[0];
    const Words rest(words.begin() + 1, words.end());
    if (name == "true" || name == "false" || name == ":") return {name != "false"};
    if (functions_.contains(name)) {
      call(functions_.at(name), rest);
    } else if (name == "exit" || name == "return") {
      leave(name == "exit");
    } else if (name == "unset") {
      for (const std::string& variable : rest) variables_.set(variable, std::nullopt);
    } else if (name == "read" && node.document > 0 && rest.size() > 1) {
      variables_.set(rest[rest.size() - 2], Words{rest.back()});
    } else if (name == "read" || name == "let" || name == "mapfile" || name == "getopts") {
      forget(node, rest);
    } else if (name == "shift") {
      shift(parse_unsigned(rest.empty() ? "1" : rest[0]).value_or(1));
    } else if ((name == "source" || name == ".") && !rest.empty()) {
      source(node, rest[0]);
    } else if (name != "echo" && name != "printf") {
      consider(node, split_at_blanks(joined(words)));
    }
    // As in: cd work && torchrun.
    static const std::set<std::string> succeeding{".",     "cd",     "conda", "echo",
                                                  "mkdir", "module", "set",   "source"};
    return succeeding.contains(name) ? Truth{} : unknown(node);
  }

  // A certain exit before any launch guards against a missing argument, which is asked for later.
  void leave(bool is_exit) {
    if (!is_exit) leaving_ = Leaving::function;
    if (is_exit && (open_branches_ > 0 || launches_ > 0)) leaving_ = Leaving::script;
  }

  Words arguments() { return expander_.words("\"$@\""); }

  void set_arguments(const Words& values) { variables_.set("@", values); }

  void shift(uint64_t count) {
    Words values = arguments();
    values.erase(values.begin(),
                 values.begin() + static_cast<ptrdiff_t>(std::min<uint64_t>(count, values.size())));
    set_arguments(values);
  }

  void call(Function function, const Words& values) {
    const Words* const found = variables_.find("@");
    const std::optional<Words> outer = found == nullptr ? std::nullopt : std::optional(*found);
    set_arguments(values);
    run_in(function);
    variables_.set("@", outer);
  }

  // The front of its path is often worked out at run time, so that is taken to be the folder.
  void source(const Node& node, const std::string& word) {
    const std::filesystem::path known =
        std::filesystem::path(without_doubts(word)).lexically_normal();
    for (const std::filesystem::path& inner : {known.relative_path(), known.filename()}) {
      std::error_code ignored;
      if (inner.empty() || *inner.begin() == ".." || !is_regular_file(folder_ / inner, ignored))
        continue;
      const std::string text = read_user_text(launch_.sourced.emplace_back(folder_ / inner));
      require_plain_script(text);
      return run_text(text);
    }
    notes_.insert(
        fmt::format("line {} sources {}, which is not in the script's folder and is not read",
                    node.line, quote(known.string())));
  }

  void consider(const Node& node, const Words& words) {
    const auto count = [&](const Words& list) {
      return std::count_if(list.begin(), list.end(), [&](const std::string& word) {
        return is_setting_(without_doubts(word));
      });
    };
    const auto own = count(words);
    if (own == 0) return;
    if (words[0].starts_with('-')) {
      notes_.insert(fmt::format(
          "line {} is not passed: the line before it does not end in a backslash", node.line));
      return;
    }
    ++launches_;
    const auto earlier = count(launched());
    if (earlier > 0)
      notes_.insert("several commands have Megatron's flags, and the first with the most is read");
    if (own > earlier) variables_.set(kLaunch, Words{joined(words)});
  }

  // An elif or a case's arm counts as a level, so this allows more than the parser does.
  struct Depth {
    Depth(Interpreter& owner, const Node& node) : depth(owner.depth_) {
      if (++depth > 4 * kMaxNesting)
        throw InputError(fmt::format("line {}: calls and branches go more than {} deep", node.line,
                                     4 * kMaxNesting));
    }
    Depth(const Depth&) = delete;
    Depth& operator=(const Depth&) = delete;
    ~Depth() { --depth; }

    int& depth;
  };
  enum class Leaving : uint8_t { nothing, function, script };

  std::filesystem::path folder_;
  Expander& expander_;
  Variables& variables_;
  const std::function<bool(const std::string&)>& is_setting_;
  Launch& launch_;
  std::deque<Script> scripts_;
  const Script* script_ = nullptr;
  std::map<std::string, Function> functions_;
  std::set<std::string> notes_;
  Leaving leaving_ = Leaving::nothing;
  size_t launches_ = 0;
  int open_branches_ = 0;
  int depth_ = 0;
};

}  // namespace

void require_plain_script(std::string_view text) {
  if (text.find_first_of("\x01\x02") != std::string_view::npos)
    throw InputError("it has control characters, so it is not a script");
}

Words interpret(std::string_view text, const std::filesystem::path& folder, Expander& expander,
                Variables& variables, const std::function<bool(const std::string&)>& is_setting,
                Launch& launch) {
  return Interpreter(folder, expander, variables, is_setting, launch).launch_of(text);
}

}  // namespace optbench::suite::shell
