#include "lib/suite/replay_case.h"

#include <fmt/format.h>

#include "lib/core/errors.h"

namespace optbench::suite {

AxisValues recorded_values(const Hyperparameters& h) {
  const auto text = [](auto value) { return fmt::format("{}", value); };
  // The recorded gradients are already clipped.
  AxisValues values{{"model", "trace"},
                    {"clip_grad", "0"},
                    {"optimizer", name_of(h.algorithm)},
                    {"lr", text(h.lr)},
                    {"weight_decay", text(h.weight_decay)},
                    {"maximize", text(h.maximize)}};
  for (const FieldSpec& field : rule_of(h).fields) values[field.axis] = field.text_of(field.of(h));
  return values;
}

AxisValues with_recorded_defaults(AxisValues given, const subject::Replay& replay) {
  const std::vector<Hyperparameters>& rules = replay.settings();
  given.merge(recorded_values(rules.front()));
  for (const Hyperparameters& other : rules) {
    const bool is_scalar_rule =
        other.algorithm == Algorithm::adam || other.algorithm == Algorithm::lion;
    if (rule_of(rules.front()).reach != Reach::matrix || !is_scalar_rule) continue;
    given.merge(recorded_values(other));
    given.emplace("muon_scalar_optimizer", name_of(other.algorithm));
  }
  if (given.at("model") != "trace")
    throw InputError("a trace brings its own tensors, so it takes no --model");
  if (given.at("optimizer") == name_of(Algorithm::unknown))
    throw InputError(
        "the trace's rule is not known, so its gradients need an --optimizer to be replayed with");
  return given;
}

AxisValues without_unused_formats(AxisValues given, const CaseConfig& config) {
  for (const auto& [order, axis] : {std::pair{1, "exp_avg_dtype"}, {2, "exp_avg_sq_dtype"}}) {
    const auto has_order = [&, wanted = order](Algorithm rule) {
      return config.uses(rule) &&
             std::ranges::count(rule_of(rule).slots, wanted, &SlotSpec::order) > 0;
    };
    if (std::ranges::none_of(kAlgorithms, has_order)) given.erase(axis);
  }
  return given;
}

bool is_recorded_axis(const std::string& name, const CaseConfig& config) {
  if (name == "muon_scalar_optimizer") return config.has_scalar_optimizer();
  return std::ranges::any_of(kAlgorithms, [&](Algorithm algorithm) {
    return config.uses(algorithm) && recorded_values({.algorithm = algorithm}).contains(name);
  });
}

bool replays_every_format(const AxisLists& flags) {
  if (!flags.contains("grads") || flags.contains("subject")) return false;
  CaseConfig config;
  find_axis("grads")->domain.apply(config, flags.at("grads").front());
  return !config.trace.empty() && std::ranges::none_of(flags, [](const auto& flag) {
    return find_axis(flag.first)->section == "Formats";
  });
}

}  // namespace optbench::suite
