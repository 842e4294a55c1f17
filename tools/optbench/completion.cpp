#include <fmt/format.h>

#include <algorithm>
#include <iostream>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "tools/optbench/commands.h"

namespace optbench::cli {
namespace {

// Each hands the words before the cursor to the program, and offers files where that has nothing.
const std::map<std::string, std::string_view>& completion_scripts() {
  static const std::map<std::string, std::string_view> scripts{
      {"bash", R"sh(_optbench() {
  local words
  read -ra words <<<"${COMP_LINE:0:COMP_POINT}"
  [[ ${COMP_LINE:COMP_POINT-1:1} == [[:space:]] ]] && words+=("")
  mapfile -t COMPREPLY < <("${words[0]}" completion --words "$(printf '%s\n' "${words[@]:1}" .)" 2>/dev/null)
  COMPREPLY=("${COMPREPLY[@]#--*=}")
  if [[ ${#COMPREPLY[@]} -gt 0 && ${words[-1]} != -* && ${words[-2]} != -* && ${#words[@]} -gt 2 ]]; then
    compopt -o filenames 2>/dev/null
    mapfile -t -O "${#COMPREPLY[@]}" COMPREPLY < <(compgen -f -- "${words[-1]}")
  fi
}
complete -o default -F _optbench optbench
)sh"},
      {"zsh", R"sh(#compdef optbench
_optbench() {
  local -a found
  found=(${(f)"$(${words[1]} completion --words "$(printf '%s\n' "${(@)words[2,CURRENT]}" .)" 2>/dev/null)"})
  compadd -a found || _files
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit -i }
if [[ $funcstack[1] == _optbench ]]; then _optbench; else compdef _optbench optbench; fi
)sh"},
      {"fish", R"sh(function __optbench_words
  set -l before (commandline -opc)
  set -l current (commandline -ct)
  $before[1] completion --words (printf '%s\n' $before[2..] "$current" . | string collect) 2>/dev/null
end
complete -c optbench -a '(__optbench_words)'
)sh"}};
  return scripts;
}

std::vector<std::string> names_in(const auto& map) {
  std::vector<std::string> names;
  names.reserve(map.size());
  for (const auto& entry : map) names.push_back(entry.first);
  return names;
}

// `lead` gets what comes before the part of the last word that is being typed.
std::vector<std::string> candidates(const std::vector<std::string>& words,
                                    const FlagsByCommand& flags, std::string& lead) {
  const std::string& last = words.back();
  if (words.size() == 1) return names_in(flags);
  if (!flags.contains(words[0])) return {};
  if (words[0] == "completion") return names_in(completion_scripts());
  // After "--" comes a job's own command line.
  if (std::find(words.begin(), words.end() - 1, "--") != words.end() - 1) return {};
  const size_t equals = last.starts_with("--") ? last.find('=') : std::string::npos;
  if (last.starts_with('-') && equals == std::string::npos) return flags.at(words[0]);
  const std::string flag =
      equals == std::string::npos ? words[words.size() - 2] : last.substr(0, equals);
  if (flag.starts_with("--") &&
      (equals != std::string::npos || flag.find('=') == std::string::npos)) {
    lead = last.substr(0, last.find_last_of(",=") + 1);
    const suite::Axis* axis = suite::find_axis(flag.substr(2));
    return axis == nullptr ? std::vector<std::string>{} : axis->domain.choices;
  }
  std::vector<std::string> suites;
  const std::vector<std::string>& own = flags.at(words[0]);
  if (std::ranges::count(own, "--filter") == 0) return suites;
  for (const suite::BuiltInSuite& built_in : suite::built_in_suites())
    suites.emplace_back(built_in.name);
  return suites;
}

}  // namespace

run::ExitStatus complete(const CompletionArguments& arguments, const FlagsByCommand& flags) {
  if (!arguments.words) {
    const auto script = completion_scripts().find(lowercase(arguments.shell));
    if (script == completion_scripts().end())
      throw InputError(fmt::format("unknown shell {}; {}", quote(arguments.shell),
                                   suggest(arguments.shell, names_in(completion_scripts()))));
    std::cout << script->second;
    return run::ExitStatus::passed;
  }
  // A last line keeps a shell from dropping an empty word before it.
  std::vector<std::string> words = split(*arguments.words, '\n');
  if (words.size() > 1) words.pop_back();
  std::string lead;
  for (const std::string& candidate : candidates(words, flags, lead)) {
    if ((lead + candidate).starts_with(words.back())) std::cout << lead << candidate << '\n';
  }
  return run::ExitStatus::passed;
}

}  // namespace optbench::cli
