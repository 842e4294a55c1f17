#include "lib/suite/timed_checks.h"

#include "lib/core/errors.h"

namespace optbench::suite {
namespace {

constexpr int64_t kStepsBeforeTiming = 3;
// Past this, a copy of the state would take the room of a case that could be timed beside it.
constexpr int64_t kMostElementsToCopy = int64_t{1} << 26;

bool can_replay(AxisValues values) {
  values["low_memory"] = "true";
  try {
    return !config_of(values).has_ranks();
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

bool has_edge_values(const CaseConfig& config) {
  using workload::GradientPattern;
  return config.weights == workload::WeightPattern::edge || config.grads == GradientPattern::huge ||
         config.grads == GradientPattern::nonfinite;
}

void prepare_for_timing(Case& test) {
  test.is_timed = true;
  CaseConfig& config = test.config;
  // It is never timed, and is caught only under its own checks.
  if (config.fault != nullptr) return;
  std::set<std::string>& checks = config.checks.names;
  if (test.values.at("checks") == "all") {
    checks.clear();
    if (config.promises().reference_bits && test.model->elements() > kMostElementsToCopy &&
        can_replay(test.values))
      config.low_memory = true;
  }
  checks.insert({verify::kernel_check(config.promises()), "topology", "replicas"});
  // As in PyTorch, a step looks at its gradients first only if it has a reason to.
  const bool may_overflow = !config.grads || config.replay || has_edge_values(config);
  config.skips_non_finite =
      config.clip_grad > 0 || config.scales_loss() ||
      (!config.promises().own_norm && (may_overflow || checks.contains("grad_norm")));
  const bool needs_time = (checks.contains("drift") && !config.low_memory) ||
                          checks.contains("convergence") || config.loss_scaling.dynamic;
  if (config.steps == 0 && !needs_time) test.steps = std::min(test.steps, kStepsBeforeTiming);
  test.steps = config.replay ? test.steps : std::max(test.steps, kStepsBeforeTiming);
}

}  // namespace optbench::suite
