#include "lib/verify/verifier.h"

#include <algorithm>

#include "lib/verify/check_table.h"
#include "lib/verify/checks/convergence_check.h"
#include "lib/verify/checks/drift_check.h"
#include "lib/verify/checks/first_step_checks.h"
#include "lib/verify/checks/foreign_norm_check.h"
#include "lib/verify/checks/formula_match.h"
#include "lib/verify/checks/fp32_check.h"
#include "lib/verify/checks/hazards.h"
#include "lib/verify/checks/movement_check.h"
#include "lib/verify/checks/reference_check.h"
#include "lib/verify/checks/resume_check.h"
#include "lib/verify/checks/rounding_check.h"
#include "lib/verify/checks/settings_check.h"
#include "lib/verify/checks/step_check.h"
#include "lib/verify/checks/topology_check.h"

namespace optbench::verify {
namespace {

Findings findings_of(const std::vector<const Check*>& checks) {
  Findings findings;
  for (const Check* check : checks) check->conclude(findings);
  // A wrong setting comes first, since it explains why the steps are wrong too.
  const auto place = [](const CheckResult& check) {
    const bool explains = check.name == kSettingsCheck && check.status == Status::fail;
    return explains ? 0 : 1 + position_of(check.name);
  };
  std::stable_sort(findings.checks.begin(), findings.checks.end(),
                   [&](const CheckResult& a, const CheckResult& b) { return place(a) < place(b); });
  return findings;
}

// A wrong step stays wrong whatever happens later. Drift, convergence and movement are of a whole
// run, and are not among `stepwise`.
void replay_keeping_failures(subject::StepSource& source,
                             const std::vector<subject::StepObserver*>& observers,
                             const std::vector<const Check*>& stepwise) {
  try {
    subject::replay(source, observers);
  } catch (const std::exception& error) {
    // Ranks conclude together, which they cannot do once one has thrown.
    if (source.layout().peers != nullptr || source.layout().is_recorded) throw;
    std::vector<CheckResult> failures = findings_of(stepwise).checks;
    std::erase_if(failures, [](const CheckResult& check) { return check.status != Status::fail; });
    if (failures.empty()) throw;
    throw FailedThenEnded(error.what(), std::move(failures));
  }
}

}  // namespace

int bytes_per_element(const CheckSelection& selection, const Storage& storage) {
  if (selection.names.contains("drift"))
    return Fp32Run::bytes_per_element(storage) + kDriftBytesPerElement;
  return selection.names.contains("fp32") && should_equal_fp32(storage)
             ? Fp32Run::bytes_per_element(storage)
             : 0;
}

Findings verify(subject::StepSource& source, const CheckSelection& selection,
                const std::vector<subject::StepObserver*>& others,
                std::vector<std::unique_ptr<Check>> extra) {
  const RunLayout& layout = source.layout();
  const auto selected = [&](const char* name) { return selection.names.contains(name); };
  const bool equals_fp32 =
      selected("fp32") && layout.loss_scale_is_exact &&
      !layout.any_storage([](const Storage& storage) { return !should_equal_fp32(storage); });

  ParamCast cast(layout);
  std::vector<subject::StepObserver*> observers{&cast};
  std::unique_ptr<Fp32Run> fp32_run;
  if (equals_fp32 || selected("drift")) {
    fp32_run = std::make_unique<Fp32Run>(layout);
    observers.push_back(fp32_run.get());
  }
  std::vector<std::unique_ptr<Check>> checks;
  std::vector<const Check*> stepwise;
  const auto add_stepwise = [&](std::unique_ptr<Check> check) {
    stepwise.push_back(checks.emplace_back(std::move(check)).get());
  };
  Mismatches from_reference;
  // Under a summation bound the other checks take the subject's gradient on trust, so it must run.
  const bool checks_topology =
      layout.peers != nullptr && (selected("topology") || layout.summation_depth);
  if (selected("reference") || checks_topology)
    add_stepwise(make_reference_check(layout, cast, from_reference, selected("reference")));
  if (equals_fp32) add_stepwise(make_fp32_check(layout, *fp32_run, cast));
  if (selected("step")) add_stepwise(make_step_check(layout, cast));
  if (selected("rounding")) add_stepwise(make_rounding_check(layout));
  if (selected("drift")) checks.push_back(make_drift_check(layout, *fp32_run, selection.max_drift));
  // Another optimizer's step is judged with its own norm, so that must always be.
  if (layout.is_foreign) {
    add_stepwise(make_foreign_norm_check(layout));
  } else if (selected("grad_norm")) {
    checks.push_back(make_grad_norm_check());
  }
  if (selected("loss")) checks.push_back(make_loss_check());
  checks.push_back(make_convergence_check(
      layout, selected("convergence") ? selection.max_loss_gap : std::nullopt));
  if (selected("resume")) add_stepwise(make_resume_check(layout));
  add_stepwise(make_settings_check(source));
  if (checks_topology) checks.push_back(make_topology_check(layout, from_reference));
  std::move(extra.begin(), extra.end(), std::back_inserter(checks));
  checks.push_back(make_movement_check(layout));
  if (layout.is_foreign || layout.is_recorded) {
    checks.push_back(make_formula_match());
    checks.push_back(make_hazard_warnings(layout));
  }
  std::vector<const Check*> all;
  for (const std::unique_ptr<Check>& check : checks) {
    observers.push_back(check.get());
    all.push_back(check.get());
  }
  observers.insert(observers.end(), others.begin(), others.end());

  replay_keeping_failures(source, observers, stepwise);
  return findings_of(all);
}

}  // namespace optbench::verify
