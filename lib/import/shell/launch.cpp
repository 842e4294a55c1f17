// Which of a script's programs is the training.
#include <fmt/format.h>

#include <algorithm>

#include "lib/import/shell/interpreter.h"

namespace optbench::importer::shell {

Words Interpreter::launched() {
  return split_at_blanks(joined(variables_.value_of(kLaunch).value_or(Words{})));
}

// A launcher counts too, since all of its flags may be unknown.
int64_t Interpreter::settings_in(const Words& words) const {
  return std::ranges::count_if(words, [&](const std::string& word) {
    return word == "torchrun" || is_setting_(without_unknowns(word));
  });
}

// A command within one word, as for bash -c, ssh or a here-document, is a script of its own.
void Interpreter::start_program(const Node& node, const Words& words) {
  for (size_t index = 1; index < words.size(); ++index) {
    const Words parts = split_at_blanks(words[index]);
    const bool follows_shell = index > 1 && words[index - 2].ends_with("sh") &&
                               words[index - 1].starts_with('-') && words[index - 1].ends_with('c');
    if (parts.empty() || parts[0].starts_with('-') ||
        !(follows_shell || (parts.size() > 1 && settings_in(parts) > 0)))
      continue;
    return run_apart([&] { run_text(words[index]); });
  }
  consider(node, split_at_blanks(joined(words)));
}

void Interpreter::consider(const Node& node, const Words& words) {
  const int64_t own = settings_in(words);
  if (own == 0) return;
  if (words[0].starts_with('-')) {
    notes.insert(fmt::format(
        "line {} is not passed: the line before it does not end in a backslash", node.line));
    return;
  }
  ++launches_;
  const Words earlier = launched();
  const auto trains = [](const Words& list) {
    return std::ranges::any_of(list, [](const std::string& word) {
      const std::string flag = word.substr(0, word.find('='));
      return flag == "--lr" || flag == "--learning_rate";
    });
  };
  const auto take = [&] {
    variables_.set(kLaunch, Words{joined(words)});
    return true;
  };
  if (trains(earlier) && trains(words)) {
    const std::string cause = swept_.empty() ? "it starts several trainings that differ"
                                             : fmt::format("it loops over ${}", swept_);
    return variables_.take_either([] { return true; }, take, variables_.mark({cause, swept_}));
  }
  if (!earlier.empty())
    notes.insert("several commands have a trainer's flags, and the first with the most is read");
  if (own > settings_in(earlier)) take();
}

}  // namespace optbench::importer::shell
