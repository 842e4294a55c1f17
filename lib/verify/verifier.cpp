#include "lib/verify/verifier.h"

#include <algorithm>

#include "lib/verify/checks/drift_check.h"
#include "lib/verify/checks/trace/job_checks.h"

namespace optbench::verify {

// These are defined in recorded_job.cpp, checks/formula_match.cpp and checks/hazards.cpp.
// NOLINTNEXTLINE(readability-redundant-declaration): a batch may hold a definition before this
MakeCheck add_coverage_count, add_formula_match, add_hazard_warnings;

CheckSet::CheckSet(subject::StepSource& steps, const CheckSelection& asked,
                   const CheckInputs& given)
    : source(steps),
      layout(steps.layout()),
      selection(asked),
      inputs(given),
      cast(layout),
      unrounded(layout) {
  for (const CheckSpec& spec : check_table()) {
    adding_ = spec.question;
    if (spec.runs(selection, inputs.facts)) spec.make(*this);
  }
  // The rest describe the whole run, and judge nothing.
  adding_ = Question::progress;
  if (!runs("convergence")) check_named("convergence").make(*this);  // for the loss curve
  add_coverage_count(*this);
  add_unknown_rule_check(*this);
  if (layout.promises.reference_bits) return;
  add_formula_match(*this);
  add_hazard_warnings(*this);
}

const Fp32Run& CheckSet::fp32_run() {
  if (!fp32_run_) fp32_run_ = std::make_unique<Fp32Run>(layout);
  return *fp32_run_;
}

Findings CheckSet::run() {
  std::vector<subject::StepObserver*> observers{&cast, &unrounded};
  if (fp32_run_) observers.push_back(fp32_run_.get());
  for (const auto& entry : checks_) observers.push_back(entry.second.get());
  observers.insert(observers.end(), inputs.observers.begin(), inputs.observers.end());
  try {
    subject::replay(source, observers);
  } catch (const std::exception& error) {
    // Ranks conclude together, which they cannot do once one has thrown.
    if (layout.peers != nullptr || layout.is_recorded) throw;
    std::vector<CheckResult> failures = conclude(true).checks;
    std::erase_if(failures, [](const CheckResult& check) { return !check.has_failed(); });
    if (failures.empty()) throw;
    throw FailedThenEnded(error.what(), std::move(failures));
  }
  Findings findings = conclude(false);
  if (inputs.job != nullptr) inputs.job->conclude(findings);
  return findings;
}

Findings CheckSet::conclude(bool is_cut_short) const {
  Findings findings;
  for (const auto& [question, check] : checks_) {
    // A wrong step stays wrong whatever happens later, but part of a run says nothing of the whole.
    if (!is_cut_short || question == Question::update || question == Question::other)
      check->conclude(findings);
  }
  // A wrong setting comes first, since it explains why the steps are wrong too.
  std::stable_partition(
      findings.checks.begin(), findings.checks.end(),
      [](const CheckResult& check) { return check.name == "settings" && check.has_failed(); });
  return findings;
}

int bytes_per_element(const CheckSelection& selection, const RunFacts& facts,
                      const Storage& storage) {
  if (check_named("drift").runs(selection, facts) && !facts.is_low_memory)
    return Fp32Run::bytes_per_element(storage) + drift_bytes_per_element(storage);
  return check_named("fp32").runs(selection, facts) ? Fp32Run::bytes_per_element(storage) : 0;
}

}  // namespace optbench::verify
