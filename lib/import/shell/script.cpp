#include "lib/import/shell/script.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <re2/re2.h>

#include <algorithm>

#include "lib/import/shell/interpreter.h"
#include "lib/import/shell/tokens.h"

namespace optbench::importer::shell {
namespace {

// Slurm turns these comments into variables.
void read_slurm_options(std::string_view text, Variables& variables) {
  static const RE2 option(R"((?m)^#SBATCH\s+(-N|--[a-z-]+)[= ]*(?:[a-z0-9]+:)*([0-9]+)(?:\s|$))",
                          RE2::Latin1);
  static const std::map<std::string, Words> names{
      {"-N", {"SLURM_NNODES", "SLURM_JOB_NUM_NODES"}},
      {"--nodes", {"SLURM_NNODES", "SLURM_JOB_NUM_NODES"}},
      {"--ntasks", {"SLURM_NTASKS"}},
      {"--ntasks-per-node", {"SLURM_NTASKS_PER_NODE"}},
      {"--gpus-per-node", {"SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"}},
      {"--gres", {"SLURM_GPUS_ON_NODE"}}};
  re2::StringPiece rest(text.data(), text.size());
  for (std::string flag, count; RE2::FindAndConsume(&rest, option, &flag, &count);) {
    if (!names.contains(flag)) continue;
    for (const std::string& name : names.at(flag)) variables.set(name, Words{count});
  }
}

// None unless it starts with a flag.
std::optional<Words> listed_arguments(std::string_view text, Expander& expander) {
  Words arguments;
  for (Tokens tokens(text); !tokens.peek().text.empty();) {
    const Token token = tokens.take();
    if (token.is("\n")) continue;
    if (arguments.empty() && !expander.text(token.text).starts_with("--")) return std::nullopt;
    for (const std::string& word : split_at_blanks(expander.text(token.text)))
      arguments.push_back(word);
  }
  return arguments;
}

// For a file that only defines lists, for another to source.
Words arguments_in_variables(const Variables& variables) {
  Words arguments;
  for (const auto& entry : variables.all()) {
    const Words words = split_at_blanks(joined(entry.second));
    if (!words.empty() && words[0].starts_with("--"))
      arguments.insert(arguments.end(), words.begin(), words.end());
  }
  return arguments;
}

// With srun and no torchrun, each task is a rank.
void add_slurm_tasks(Variables& variables, Words& arguments) {
  const auto counts_ranks = [](const std::string& word) { return word.starts_with("--nproc"); };
  if (std::ranges::any_of(arguments, counts_ranks)) return;
  const Words* nodes = variables.find("SLURM_NNODES");
  const Words* tasks = variables.find("SLURM_NTASKS_PER_NODE");
  if (nodes != nullptr && tasks != nullptr)
    arguments.insert(arguments.end(),
                     {"--nnodes", joined(*nodes), "--nproc-per-node", joined(*tasks)});
}

}  // namespace

Launch find_launch(std::string_view text, const std::filesystem::path& folder, Answers& answers,
                   const std::function<bool(const std::string& flag)>& is_setting) {
  Variables variables(answers);
  Expander expander(variables);
  Launch launch;
  require_plain_script(text);
  std::optional<Words> arguments = listed_arguments(text, expander);
  if (!arguments) {
    read_slurm_options(text, variables);
    Interpreter interpreter(folder, expander, variables, is_setting);
    arguments = interpreter.launch_of(text);
    launch.notes.assign(interpreter.notes.begin(), interpreter.notes.end());
    launch.sourced = interpreter.sourced;
    if (arguments->empty()) arguments = arguments_in_variables(variables);
    add_slurm_tasks(variables, *arguments);
  }
  for (const std::string& word : *arguments) {
    Argument& argument = launch.arguments.emplace_back(Argument{without_unknowns(word), "", ""});
    if (!has_unknown(word)) continue;
    argument.why_unknown = variables.first_unknown_in(word).cause;
    argument.variable = variables.first_unknown_in(word).variable;
  }
  if (!expander.assumed_unset.empty())
    launch.notes.push_back(
        fmt::format("these are taken not to be set, unless --set gives them: ${}",
                    fmt::join(expander.assumed_unset, ", $")));
  return launch;
}

}  // namespace optbench::importer::shell
