// Walks a script's commands. Where it cannot tell which way a test goes, it takes both.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <span>

#include "lib/import/shell/conditions.h"
#include "lib/import/shell/script.h"
#include "lib/import/shell/syntax.h"

namespace optbench::importer::shell {

// Throws InputError if the script holds the control characters that an unknown's mark is made of.
void require_plain_script(std::string_view text);

class Interpreter {
 public:
  Interpreter(std::filesystem::path folder, Expander& expander, Variables& variables,
              std::function<bool(const std::string&)> is_setting)
      : folder_(std::move(folder)),
        expander_(expander),
        variables_(variables),
        is_setting_(std::move(is_setting)) {}

  // Follows the script, and returns the words of the command that starts training, if any does.
  Words launch_of(std::string_view text);

  std::set<std::string> notes;
  std::vector<std::filesystem::path> sourced;

 private:
  struct Function {
    const Script* script;
    const Node* body;
  };
  // What a continue, break, return or exit is leaving. A turn is one pass through a loop.
  enum class Leaving : uint8_t { nothing, turn, loop, function, script };
  // The values to restore to variables when their scope ends.
  using Scope = std::map<std::string, std::optional<Words>>;
  class Depth;

  // Control flow, in interpreter.cpp.
  void run_text(std::string_view text);
  void run_in(Function function);
  Truth run(const Node& node);
  Truth run_chain(const Node& node);
  void run_branches(const Node& node, size_t index);
  void run_cases(const Node& node, const std::string& subject, size_t index);
  void run_repeat(const Node& node);
  void run_each(const Node& node);
  bool run_turn(const Node& body);
  void run_apart(const std::function<void()>& work);
  void branch(const Truth& truth, const std::function<void()>& yes,
              const std::function<void()>& no);
  Truth unknown(const Node& node);

  // One command, in commands.cpp.
  Truth run_command(const Node& node);
  Truth run_words(const Node& node, const Words& words);
  Truth run_arithmetic(const Node& node, const std::string& raw);
  bool run_builtin(const Node& node, const std::string& name, const Words& rest);
  Words words_of(std::span<const std::string> raw);
  void assign(const std::string& raw);
  void declare(const Node& node, std::span<const std::string> raw);
  void forget(const Node& node, std::string_view names);
  void keep_for(Scope& scope, const std::string& name);
  void restore(const Scope& scope);
  void call(Function function, const Words& values);
  void source(const Node& node, const std::string& word);

  // The launch, in launch.cpp.
  void start_program(const Node& node, const Words& words);
  void consider(const Node& node, const Words& words);
  int64_t settings_in(const Words& words) const;
  Words launched();

  std::filesystem::path folder_;
  Expander& expander_;
  Variables& variables_;
  std::function<bool(const std::string&)> is_setting_;
  std::deque<Script> scripts_;
  const Script* script_ = nullptr;
  std::map<std::string, Function> functions_;
  std::vector<Scope> calls_;
  std::string swept_;  // the variable of the innermost for loop
  Leaving leaving_ = Leaving::nothing;
  size_t launches_ = 0;
  int open_branches_ = 0;
  int depth_ = 0;
};

}  // namespace optbench::importer::shell
