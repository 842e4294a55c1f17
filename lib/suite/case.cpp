#include "lib/suite/case.h"

#include <fmt/format.h>

#include <algorithm>

#include "lib/core/errors.h"
#include "lib/core/text.h"
#include "lib/subject/faults/fault.h"
#include "lib/subject/python/python_subject.h"
#include "lib/suite/axes/comma_lists.h"
#include "lib/suite/replay_case.h"
#include "lib/verify/checks/drift_check.h"
#include "lib/workload/networks.h"

namespace optbench::suite {
namespace {

constexpr int64_t kUsualSteps = 100;
constexpr int64_t kFewestSteps = 5;
constexpr int64_t kMostElementSteps = int64_t{1} << 30;

bool is_default(const std::string& axis, const std::string& value) {
  return find_axis(axis)->fallback == value;
}

// The settings that optimizers in Python have built in, where they are not the library's. Few could
// run a case that asked for the library's. A flag is not among them, since any subject may take it.
AxisValues subject_defaults(const AxisValues& given) {
  AxisValues values;
  if (!given.contains("optimizer") || !given.contains("subject") ||
      !subject::is_python_subject(given.at("subject")))
    return values;
  for (const FieldSpec& field : rule_of(algorithm_named(given.at("optimizer"))).fields) {
    const auto own = field.defaults_in.find("subject");
    if (own != field.defaults_in.end() && field.range != FieldSpec::Range::flag)
      values[field.axis] = field.text_of(own->second);
  }
  return values;
}

void require_possible_workload(const CaseConfig& config) {
  if (!config.grads && !workload::has_network(config.model))
    throw InputError("--grads backprop needs --model linear or mlp");
  if (config.fp8_param_gather && config.precision.fp8.scaling == Fp8Scaling::none)
    throw InputError("--fp8-param-gather needs an --fp8-recipe");
  if (config.fp8_param_gather && config.precision.param != DType::bf16)
    throw InputError("--fp8-param-gather needs --params-dtype bf16");
}

// The library can do all of these; a step's record cannot show them.
void require_possible_reload(const CaseConfig& config) {
  if (config.reload == subject::Reload::none) return;
  if (config.fp8_param_gather) throw InputError("a reload of FP8 parameters cannot be checked");
  if (config.reload == subject::Reload::state_dict &&
      (!config.grads || !config.usual_storage().has(Slot::master))) {
    throw InputError(
        "a reload from a state dict can be checked only with a master and synthetic gradients");
  }
}

void require_possible_ranks(const CaseConfig& config) {
  validate(config.mesh);
  if (config.distributed.overlap_param_gather && !config.distributed.sharded)
    throw InputError("--overlap-param-gather needs --use-distributed-optimizer");
  if (config.has_ranks() && config.reload == subject::Reload::state_dict)
    throw InputError("a distributed optimizer reloads from the model, not from a state dict");
  if (!config.reshard_to) return;
  validate(*config.reshard_to);
  optim::require_reshardable(config.sharding_type, config.mesh, *config.reshard_to);
  if (config.uses(Algorithm::muon) && config.muon_tp_mode != optim::TpMode::duplicated &&
      config.reshard_to->tp != config.mesh.tp)
    throw InputError(
        "--reshard-to can change tp only under --muon-tp-mode duplicated: the other modes' updates "
        "depend on it");
  const bool has_file =
      config.checkpoint == CheckpointKind::automatic || config.checkpoint == CheckpointKind::file;
  if (!has_file || !config.checks.names.contains("resume") || config.steps == 1)
    throw InputError("--reshard-to needs the resume check, two steps and a checkpoint file");
}

void require_possible_subject(const CaseConfig& config) {
  if (config.tests_library() &&
      (config.memory_format != "contiguous" || config.restart_memory_format != "none"))
    throw InputError("memory formats are for another --subject: optbench takes contiguous tensors");
  if (config.tests_library() && !config.variants.declared().empty())
    throw InputError("--variant is for another --subject: optbench has none");
  if (config.restart_memory_format != "none" && config.steps == 1)
    throw InputError("a restart needs two steps");
  if (!config.trace.empty() &&
      (config.has_ranks() || config.distributed.microbatches > 1 ||
       config.distributed.per_token_loss || config.low_memory || config.layers > 0))
    throw InputError(
        "a trace is replayed whole, on one rank, as one microbatch and without --low-memory");
  for (const Algorithm rule : config.algorithms()) {
    if (config.tests_library() && !has_kernel(rule))
      throw InputError(
          fmt::format("optbench judges {} but has no kernel for it, so it needs a --subject: one "
                      "that has the rule, or scalar for the reference's arithmetic",
                      rule_of(rule).title));
  }
}

void require_possible_fault(const CaseConfig& config) {
  using Host = subject::Fault::Host;
  if (config.fault == nullptr) return;
  const Algorithm algorithm = config.hyperparameters.algorithm;
  if (const std::vector<Algorithm>& rules = config.fault->rules;
      !rules.empty() && std::ranges::count(rules, algorithm) == 0)
    throw InputError(fmt::format("that fault cannot be planted in {}", rule_of(algorithm).title));
  const Host host = config.fault->host;
  if (config.subject != (host == Host::scalar ? "scalar" : "optbench") ||
      config.backend == "cuda" || (host != Host::scalar && config.backend != "cpu") ||
      config.has_ranks() != (host == Host::ranks))
    throw InputError(fmt::format(
        "that fault needs {}; optbench run faults plants each with the settings that show it",
        host == Host::scalar ? "--subject scalar, on one rank"
                             : fmt::format("--subject optbench and --backend cpu, with {} ranks",
                                           host == Host::ranks ? "several" : "no")));
}

}  // namespace

// A control character is written as an escape, so that the command can be shown in a terminal.
std::string shell_word(const std::string& text) {
  constexpr std::string_view kPlain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./,:@";
  if (text.find_first_not_of(kPlain) == std::string::npos) return text;
  const bool needs_escapes = printable(text) != text;
  std::string word;
  for (const char letter : text) {
    if (needs_escapes && (letter == '\\' || letter == '\'')) word += '\\';
    word += !needs_escapes && letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  }
  return fmt::format("{}'{}'", needs_escapes ? "$" : "", printable(word));
}

AxisValues with_world_applied(AxisValues given) {
  const auto world = given.extract("world");
  if (world.empty() || is_default("world", world.mapped())) return given;
  const auto factor = [&](const char* axis) {
    return given.contains(axis) ? std::stoll(given.at(axis)) : 1;
  };
  const int64_t wanted = std::stoll(world.mapped());
  const int64_t others = factor("tp") * factor("cp") * factor("pp");
  if (wanted % others != 0)
    throw InputError(
        fmt::format("tp x cp x pp is {}, which does not divide --world {}", others, wanted));
  given.emplace("dp", std::to_string(wanted / others));
  if (factor("dp") != wanted / others)
    throw InputError(
        fmt::format("tp x cp x dp x pp is {}, not --world {}", others * factor("dp"), wanted));
  return given;
}

AxisValues with_defaults(const AxisValues& given) {
  AxisValues values = given;
  values.merge(subject_defaults(given));
  if (given.contains("grads") && given.at("grads") == "backprop") values.emplace("model", "mlp");
  for (const Axis& axis : axes()) {
    if (axis.sets.empty()) values.emplace(axis.name, axis.fallback);
  }
  return values;
}

CaseConfig config_of(const AxisValues& values) {
  CaseConfig config;
  for (const Axis& axis : axes()) {
    if (axis.sets.empty()) axis.domain.apply(config, values.at(axis.name));
  }
  config.storages();  // throws if the formats do not go together
  require_possible_workload(config);
  require_possible_reload(config);
  require_possible_ranks(config);
  require_possible_subject(config);
  require_possible_fault(config);
  // Another memory format may round another way, so the step check judges such a restart.
  if (config.restart_memory_format != "none") config.checks.names.erase("resume");
  if (config.backend == "cuda" && !config.isa.empty())
    throw InputError("--isa is for the cpu back end, not cuda");
  if (config.low_memory) {
    if (config.fp8_param_gather || !config.grads || config.reload == subject::Reload::state_dict) {
      throw InputError(
          "--low-memory cannot replay FP8 parameters, backprop or a reload from a state dict");
    }
    if (const std::string_view reason = config.inexact_products(); !reason.empty())
      throw InputError(fmt::format("--low-memory cannot replay Muon, since {}", reason));
    if (config.checks.names.contains("fp32") && values.at("checks") != "all")
      throw InputError("--low-memory cannot run the fp32 check");
  }
  return config;
}

std::string id_of(const std::string& suite, const AxisValues& values) {
  std::string id = suite;
  for (const auto& [axis, value] : values) {
    if (!is_default(axis, value))
      id += fmt::format("{}{}={}", id.size() == suite.size() ? '/' : ',', axis, value);
  }
  return id;
}

int64_t steps_of(const CaseConfig& config, int64_t elements) {
  if (config.steps > 0) return config.steps;
  if (config.replay) return config.replay->steps();
  const bool lossless = config.usual_storage().lossless_state();
  const RuleSpec& rule = rule_of(config.hyperparameters);
  const SlotSpec* slowest = rule.average(rule.average(2) == nullptr ? 1 : 2);
  const double beta = slowest == nullptr ? 0 : config.hyperparameters[slowest->beta];
  // Stored digests depend on this length. Where it is short of drift's horizon, a probe goes on.
  const int64_t wanted = std::max(kUsualSteps, lossless ? 0 : verify::moment_horizon(beta));
  return std::max(kFewestSteps, std::min(wanted, (kMostElementSteps - 1) / elements));
}

std::string command_for(const Case& test, const AxisValues& resolved) {
  const bool through_suite = !test.expected_failures.empty();
  AxisValues values = through_suite ? test.values : resolved;
  // The other cases of its run chose this, and the command has none of them.
  values["microbatches"] = resolved.at("microbatches");
  std::string command = test.is_timed ? "optbench bench" : "optbench run";
  if (through_suite)
    command += fmt::format(" {} --filter {}", shell_word(test.suite_argument), shell_word(test.id));
  for (const Axis& axis : axes()) {
    if (!axis.sets.empty()) continue;
    const std::string& value = values.at(axis.name);
    // A default must be named where the suite or the trace has something else. So must one that
    // was chosen, where that matters: without --grads, drift is judged on heavy-tailed gradients as
    // well, and without --clip-grad, nothing warns that no step was clipped.
    const bool is_chosen = (test.chose_grads && axis.name == "grads") ||
                           (test.chose_clipping && axis.name == "clip_grad");
    const bool is_overridden = (through_suite ? test.flagged.contains(axis.name) : is_chosen) ||
                               (test.config.replay && is_recorded_axis(axis.name, test.config)) ||
                               subject_defaults(values).contains(axis.name);
    if (is_default(axis.name, value) && !is_overridden) continue;
    command += fmt::format(" {}{}{}", flag_of(axis.name), value.starts_with('-') ? '=' : ' ',
                           shell_word(as_plain_list(axis, value)));
  }
  return command;
}

}  // namespace optbench::suite
