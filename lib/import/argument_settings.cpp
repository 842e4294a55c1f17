#include "lib/import/argument_settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <re2/re2.h>

#include <algorithm>
#include <set>
#include <tuple>

namespace optbench::importer {
namespace {

using shell::Argument;

bool is_flag(const std::string& word) { return word.size() > 2 && word.starts_with("--"); }

bool is_switch(const std::string& key) {
  static const RE2 known(
      "bf16|fp16|sequence_parallel|swiglu|use_.*|no_.*|disable_.*|overlap_.*|.*_param_gather|.*_in_"
      "(bf16|fp32)|calculate_per_token_loss|untie_.*|group_query_attention|muon_(nesterov|(no|use|"
      "split)_.*)");
  return RE2::FullMatch(key, known);
}

// Whether the word at `index`, which is unknown, can be more than a value of the flag at `flag`.
bool may_hold_flags(const std::vector<Argument>& arguments, size_t flag, size_t index) {
  static const RE2 list_name("(?i).*(args|arguments|opts|options|flags|params|extra).*",
                             RE2::Latin1);
  const std::string& name = arguments[flag].text;
  if (is_training_flag(name) && index > flag + 1) return true;
  return is_switch(plain_key(name)) || name.find('=') != std::string::npos ||
         (!is_training_flag(name) && RE2::FullMatch(arguments[index].variable, list_name));
}

// The program's own arguments start at `own`. Throws if an unknown one may hold flags, and notes
// the other unknown ones.
void account_for_unknown_words(const std::vector<Argument>& arguments, size_t own,
                               std::vector<std::string>& notes) {
  std::set<std::string> passed_over;
  std::set<std::string> open;
  for (size_t index = 0, flag = 0; index < arguments.size(); ++index) {
    const Argument& word = arguments[index];
    if (is_flag(word.text)) flag = index;
    if (index < own || !word.text.empty() || word.why_unknown.empty()) continue;
    if (flag < own || may_hold_flags(arguments, flag, index)) {
      open.insert(word.variable.empty()
                      ? word.why_unknown
                      : fmt::format("{} (--set {}=FLAGS)", word.why_unknown, word.variable));
    } else if (!is_training_flag(arguments[flag].text)) {
      passed_over.insert(word.variable.empty() ? "that of " + arguments[flag].text
                                               : "$" + word.variable);
    }
  }
  if (!open.empty())
    throw Unresolved(
        fmt::format("its arguments may hold any setting, since {}; the flags may be left empty",
                    fmt::join(open, ", and ")));
  if (!passed_over.empty())
    notes.push_back(
        fmt::format("these are not known, and are taken for values and not for flags: {}",
                    fmt::join(passed_over, ", ")));
}

}  // namespace

bool is_training_flag(const std::string& word) {
  static const RE2 known(
      "lr|learning_rate|min_lr|lr_(decay|warmup|wsd)_.*|weight_decay|clip_grad|optimizer|(adam|"
      "muon)_.*|bf16|"
      "fp16|fp8_.*"
      "|.*loss_scale.*|"
      "(exp_avg|exp_avg_sq|main_params|main_grads)_dtype|.*_parallel_size|use_(distributed|"
      "precision_aware)_optimizer|"
      "num_layers|hidden_size|train_(iters|samples)|global_batch_size");
  return is_flag(word) && RE2::FullMatch(plain_key(word.substr(0, word.find('='))), known);
}

void add_arguments(const std::vector<Argument>& arguments, bool is_ordered, Settings& settings,
                   std::vector<std::string>& notes) {
  // Before the program's name, they are the launcher's.
  const auto is_program = [](const Argument& word) { return word.text.ends_with(".py"); };
  const auto program = std::min(std::ranges::find_if(arguments, is_program),
                                std::ranges::find_if(arguments, is_training_flag, &Argument::text));
  account_for_unknown_words(arguments, static_cast<size_t>(program - arguments.begin()), notes);

  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    if (!is_flag(word->text)) continue;
    const size_t equals = word->text.find('=');
    Setting setting{word->text.substr(0, equals), "true", word->why_unknown, word->variable};
    std::vector<std::string> values;
    if (equals != std::string::npos) values.push_back(word->text.substr(equals + 1));
    // A launcher's flag has one value, and the next word may be the program.
    const auto is_full = [&] { return word < program && !values.empty(); };
    for (auto next = word + 1; next != arguments.end() && !is_flag(next->text) && !is_full();
         ++next) {
      values.push_back(next->text);
      if (setting.why_unknown.empty())
        std::tie(setting.why_unknown, setting.variable) =
            std::tie(next->why_unknown, next->variable);
    }
    if (!values.empty()) setting.value = fmt::format("{}", fmt::join(values, " "));
    if (settings.add(setting, is_ordered))
      notes.push_back(fmt::format("{} is given twice, and the last value counts", setting.key));
  }
}

}  // namespace optbench::importer
