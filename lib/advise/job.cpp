#include "lib/advise/job.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/import/recorded_formats.h"
#include "lib/optim/state_layout.h"
#include "lib/run/layout_cost.h"
#include "lib/subject/python/model_builder.h"
#include "lib/suite/replay_case.h"
#include "lib/verify/checks/drift_check.h"

namespace optbench::advise {
namespace {

using suite::AxisValues;

// Longer than the horizon of beta2 0.95, so that the rows of rare tokens get some gradients.
constexpr int64_t kFewestProbeSteps = 1000;
constexpr int64_t kMostProbeSteps = 100'000;
// Each family is a tensor of every probe, and a tensor has a fixed cost in each step.
constexpr int64_t kMostFamilies = 12;
constexpr int64_t kMostFamilySteps = int64_t{1} << 16;

bool says_how_to_test(const suite::Axis& axis) {
  const std::set<std::string> others{"grads",   "steps", "weights",    "checks",
                                     "backend", "isa",   "low_memory", "max_loss_gap"};
  return axis.section == "Subject" || others.contains(axis.name);
}

AxisValues flagged_values(const suite::Request& request) {
  const suite::AxisLists flags = suite::parse_flags(request);
  AxisValues values;
  // In the table's order, since a shorthand precedes the axes that refine it.
  for (const suite::Axis& axis : suite::axes()) {
    const auto list = flags.find(axis.name);
    if (list == flags.end()) continue;
    if (says_how_to_test(axis))
      throw InputError(fmt::format("advise makes its own runs, so it takes no {}{}",
                                   suite::flag_of(axis.name),
                                   axis.name == "grads" ? "; give a trace as its argument" : ""));
    if (list->second.size() > 1)
      throw InputError(fmt::format("{}: advise is for one job, so it takes one value, not a list",
                                   suite::flag_of(axis.name)));
    for (const std::string& name : axis.targets()) values[name] = list->second.front();
  }
  return values;
}

// Adds what the evidence says, where `given` says nothing.
void add_evidence(const Evidence& evidence, AxisValues& given) {
  if (evidence.lr > 0) given.emplace("lr", number_text(evidence.lr));
  for (const Hyperparameters& settings : evidence.settings) {
    if (settings.algorithm == Algorithm::unknown) continue;
    AxisValues recorded = suite::recorded_values(settings);
    recorded.erase("lr");
    given.merge(recorded);
  }
  if (evidence.storage) {
    AxisValues formats = importer::formats_of(*evidence.storage);
    // The master that went with the job's own parameters may be impossible for others.
    if (given.contains("params_dtype") && given["params_dtype"] != formats["params_dtype"])
      formats.erase("main_params_dtype");
    given.merge(formats);
  }
  const bool has_layout = std::ranges::any_of(given, [](const auto& entry) {
    return suite::find_axis(entry.first)->section == "Topology" &&
           entry.second != suite::find_axis(entry.first)->fallback &&
           entry.first != "use_distributed_optimizer";
  });
  if (has_layout || evidence.shards == 1 || !std::ranges::all_of(evidence.rules, &has_kernel))
    return;
  given["dp"] = std::to_string(evidence.shards);
  given.emplace("use_distributed_optimizer", "true");
}

// With no trace or checkpoint, the tensors are --model's, and so are any stored weights.
void take_model(const suite::CaseConfig& config, const std::string& python, Evidence& evidence) {
  evidence.model = workload::load_model(config.model, subject::model_builder(python));
  evidence.notes.insert(evidence.notes.end(), evidence.model.warnings.begin(),
                        evidence.model.warnings.end());
  if (config.layers > 0) evidence.model = workload::first_layers(evidence.model, config.layers);
  const std::vector<workload::TensorSpec>& tensors = evidence.model.tensors;
  evidence.has_exact_name.assign(tensors.size(), true);
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].file) evidence.parts.push_back({index, element_count(tensors[index].shape)});
  }
  evidence.read = [tensors, parts = evidence.parts](std::span<const BlockPlace> places) {
    std::vector<SampledBlock> blocks;
    for (const BlockPlace& place : places) {
      const workload::TensorSpec& tensor = tensors[parts[place.part].tensor];
      std::vector<float> weights(static_cast<size_t>(place.length));
      tensor.file->read_floats(tensor.file->tensors().at(tensor.name), place.first, weights);
      blocks.emplace_back().weights = whole_block(weights);
    }
    return blocks;
  };
}

// The values with those of some sections of axes back at their defaults.
AxisValues without_sections(AxisValues values, const std::set<std::string>& sections) {
  for (const suite::Axis& axis : suite::axes()) {
    if (axis.sets.empty() && sections.contains(axis.section)) values[axis.name] = axis.fallback;
  }
  return values;
}

// The job's values with other formats in place of all of its own.
AxisValues with_formats(const AxisValues& values, const AxisValues& formats) {
  AxisValues all = without_sections(values, {"Formats", "Schedules"});
  all["params_dtype"] = values.at("params_dtype");
  for (const auto& [axis, value] : formats) all[axis] = value;
  return all;
}

// The reference stands in for the library where that has no kernel.
suite::CaseConfig config_for_any_rule(AxisValues values) {
  suite::CaseConfig rules;
  for (const char* axis : {"optimizer", "optimizer_for"})
    suite::find_axis(axis)->domain.apply(rules, values.at(axis));
  if (!std::ranges::all_of(rules.algorithms(), &has_kernel)) values["subject"] = "scalar";
  return suite::config_of(values);
}

}  // namespace

Job::Job(const suite::Request& request, Evidence given) : evidence(std::move(given)) {
  AxisValues asked = flagged_values(request);
  const bool has_tensors = !evidence.model.tensors.empty();
  if (has_tensors && (asked.contains("model") || asked.contains("layers")))
    throw InputError(fmt::format("a {} brings its own tensors, so it takes no --model or --layers",
                                 evidence.kind));
  const bool is_rule_flagged = asked.contains("optimizer") || asked.contains("optimizer_for");
  if (request.recipe) {
    for (const suite::ImportedValue& taken : request.recipe->taken) {
      for (const std::string& axis : suite::find_axis(taken.axis)->targets())
        asked.emplace(axis, taken.value);
    }
  }
  const bool is_rule_given = is_rule_flagged || asked.contains("optimizer");
  add_evidence(evidence, asked);
  if (asked.emplace("model", "gpt2").second && !has_tensors)
    notes.emplace_back("GPT-2 stands in for the model; --model gives yours");
  values = suite::with_defaults(suite::with_world_applied(asked));
  config = config_for_any_rule(values);
  if (!has_tensors) take_model(config, request.python, evidence);
  assign_rules(is_rule_given);
  // This plan also refuses a layout that does not fit, before any probe has taken time.
  const suite::CasePlan plan =
      suite::plan_case(with_own_rules(without_sections(values, {"Schedules"})), evidence.model, 1);
  for (const ParamGroup& group : plan.recipe.groups) {
    const double peak = group.values.lr * group.lr_mult;
    if (asked.contains("lr") && peak > 0 && (lr == 0 || peak < lr)) lr = peak;
  }
  find_steps_and_families();
  notes.insert(notes.end(), evidence.notes.begin(), evidence.notes.end());
}

// A tensor that is not to be judged, as a frozen one, gets the rule `unknown`.
void Job::assign_rules(bool is_rule_given) {
  std::vector<Algorithm>& rules = evidence.rules;
  const std::vector<workload::TensorSpec>& tensors = evidence.model.tensors;
  if (rules.empty() || is_rule_given) {
    rules.clear();
    for (const workload::TensorSpec& tensor : tensors)
      rules.push_back(config.algorithm_for(tensor));
  }
  std::set<std::pair<std::string, Algorithm>> choices;
  int64_t unknown = 0;
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (rules[index] == Algorithm::unknown) {
      ++unknown;
    } else if (matches_any(config.frozen_params, tensors[index].name)) {
      rules[index] = Algorithm::unknown;
    } else if (rules[index] != config.algorithm_for(tensors[index])) {
      choices.emplace(name_ending(tensors[index].name), rules[index]);
    }
  }
  for (const auto& [ending, rule] : choices)
    rule_choices_.push_back({NamePattern(ending, "endswith"), rule});
  if (unknown > 0 && unknown < std::ssize(tensors))
    notes.push_back(fmt::format("the advice is not for {} whose rule is not known",
                                counted(unknown, "tensor")));
}

void Job::find_steps_and_families() {
  steps = kFewestProbeSteps;
  for (const Algorithm rule : std::set(evidence.rules.begin(), evidence.rules.end())) {
    if (rule != Algorithm::unknown)
      steps = std::max(steps, verify::drift_horizon(config.settings_of(rule)));
  }
  families = sampled_families(evidence, static_cast<size_t>(std::clamp<int64_t>(
                                            kMostFamilySteps / steps, 1, kMostFamilies)));
  if (steps > kMostProbeSteps) {
    notes.push_back(fmt::format("lossy formats are not tried, since they need {} to settle",
                                counted(steps, "step")));
    steps = 0;
  }
  for (const Family& family : families) {
    elements += family.elements;
    std::map<std::pair<std::string, Shape>, size_t> positions;
    for (const size_t index : family.tensors) {
      const workload::TensorSpec& tensor = evidence.model.tensors[index];
      const auto [place, is_new] =
          positions.try_emplace({name_ending(tensor.name), tensor.shape}, copies_.size());
      if (is_new) {
        distinct_.tensors.push_back(tensor);
        copies_.push_back(0);
      }
      ++copies_[place->second];
    }
  }
}

suite::CaseConfig Job::with_own_rules(const AxisValues& all) const {
  suite::CaseConfig own = config_for_any_rule(all);
  own.rule_choices.insert(own.rule_choices.begin(), rule_choices_.begin(), rule_choices_.end());
  return own;
}

suite::CaseConfig Job::config_with(const AxisValues& formats) const {
  return with_own_rules(
      without_sections(with_formats(values, formats), {"Topology", "Groups", "The step"}));
}

double Job::state_bytes_per_param(const AxisValues& formats) const {
  const suite::CasePlan plan = suite::plan_case(config_with(formats), distinct_, 1);
  double bytes = 0;
  for (size_t index = 0; index < copies_.size(); ++index) {
    const subject::TensorRecord& tensor = plan.tensors[index];
    bytes += static_cast<double>(copies_[index]) *
             static_cast<double>(
                 optim::state_bytes(tensor.storage, tensor.shape, element_count(tensor.shape)));
  }
  return bytes / static_cast<double>(elements);
}

size_t Job::state_bytes_on_rank(const AxisValues& formats) const {
  const run::LayoutCost cost = run::cost_of_case(
      suite::plan_case(with_own_rules(with_formats(values, formats)), evidence.model, 1));
  return std::ranges::max_element(cost.ranks, {}, &optim::RankCost::state)->state;
}

AxisValues Job::present_formats() const {
  AxisValues formats;
  for (const suite::Axis& axis : suite::axes()) {
    if (axis.section == "Formats" && axis.sets.empty() && axis.name != "main_grads_dtype")
      formats[axis.name] = values.at(axis.name);
  }
  return formats;
}

std::string Job::obstacle_to_narrow_weights() const {
  if (lr == 0) return "the learning rate is not known; give --lr";
  for (const Family& family : families) {
    if (!family.can_be_judged()) continue;
    if (!family.has_own_weights) return "it takes the real weights to judge";
    // A checkpoint's moments do not give the size of such a rule's updates.
    if (!rule_of(family.rule).steps_by_lr && family.blocks.front().recorded.empty())
      return "it takes a trace to judge";
  }
  return "";
}

}  // namespace optbench::advise
