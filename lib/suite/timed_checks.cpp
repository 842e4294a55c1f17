#include "lib/suite/timed_checks.h"

#include "lib/core/errors.h"

namespace optbench::suite {
namespace {

// The first step starts from zero moments, so it cannot show how they are read.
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

void prepare_for_timing(Case& test) {
  test.is_timed = true;
  CaseConfig& config = test.config;
  // It is never timed, and is caught only under its own checks.
  if (config.fault != nullptr) return;
  std::set<std::string>& checks = config.checks.names;
  if (test.values.at("checks") == "all") {
    checks.clear();
    if (config.has_ranks()) checks = {"topology", "replicas"};
    if (!config.is_foreign() && test.model->elements() > kMostElementsToCopy &&
        can_replay(test.values))
      config.low_memory = true;
  }
  checks.insert(config.is_foreign() ? "step" : "reference");
  const bool needs_time =
      checks.contains("drift") || checks.contains("convergence") || config.loss_scaling.dynamic;
  if (config.steps == 0 && !needs_time) test.steps = std::min(test.steps, kStepsBeforeTiming);
  test.steps = config.replay ? test.steps : std::max<int64_t>(test.steps, 2);
}

}  // namespace optbench::suite
