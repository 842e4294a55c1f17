#include "lib/verify/matrix/matrix_verdict.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lib/core/text.h"
#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/job_faults.h"
#include "lib/verify/matrix/matrix_causes.h"
#include "lib/verify/matrix/matrix_input.h"

namespace optbench::verify {
namespace {

constexpr size_t kFailuresKept = 4;

// The declared formula, and then the others that are just as honest and may differ on this step.
std::vector<MuonFormula> honest_formulas(const MatrixStep& step, double least_norm) {
  std::vector<MuonFormula> formulas{MuonFormula(step.update)};
  const Storage& storage = step.tensor.storage;
  if (!storage.format(storage.first_moment()).lossless())
    formulas.emplace_back(step.update).input.takes_stored_momentum = true;
  if (step.update.values.eps < 0x1p-12 * least_norm) return formulas;
  for (size_t index = formulas.size(); index-- > 0;)
    formulas.emplace_back(MuonFormula(formulas[index])).adds_eps = true;
  return formulas;
}

// The name of the first test that a step fails, and what that means.
std::pair<const char*, const char*> failed_test(const MatrixFit& fit) {
  if (fit.symmetry > 1)
    return {"the symmetry test", "the update's singular vectors are not its momentum's"};
  if (fit.band > 1)
    return {"the band test", "the update's singular values are not the iteration's"};
  if (fit.size > 1) return {"the size test", "the weights change by more than the update"};
  return {"the decay test", "the weights do not decay as declared"};
}

}  // namespace

UpdateSizes MatrixVerdict::judge(MatrixStep step) {
  if (const std::string_view why = why_untestable(step); !why.empty()) {
    const std::lock_guard lock(mutex_);
    untestable_.insert(why);
    return {};
  }
  MuonFormula formula(step.update);
  MatrixTest test(step, formula);
  MatrixFit fit = test.fit(formula);
  const std::vector<MuonFormula> formulas = honest_formulas(step, test.least_norm());
  for (size_t index = 1; index < formulas.size() && !fit.passes(); ++index) {
    MatrixTest other(step, formulas[index]);
    if (!other.fit(formulas[index]).passes()) continue;
    formula = formulas[index];
    test = std::move(other);
    fit = test.fit(formula);
  }
  if (fit.passes() && seeks_gaps_) try_departures(step, formula, test);
  const std::lock_guard lock(mutex_);
  variants_[variant_in_words(step.update.values)];
  if (test.least_norm() < step.update.values.eps) collapsed_.insert(step.tensor.name);
  ++summary_.judged;
  summary_.elements += std::ssize(step.grad);
  summary_.worst = std::max(summary_.worst, fit.worst());
  if (!fit.passes()) keep_failure(std::move(step), fit);
  return test.update_sizes();
}

void MatrixVerdict::try_departures(const MatrixStep& step, const MuonFormula& passed,
                                   const MatrixTest& test) {
  const std::string variant = variant_in_words(step.update.values);
  for (const Departure& departure : departures_from(step.update.values)) {
    MuonFormula formula = passed;
    if (departure.aspect.empty() || !departure.change(step, formula)) continue;
    {
      const std::lock_guard lock(mutex_);
      variants_[variant].tried[departure.words] = departure.aspect;
      if (variants_[variant].ruled_out.contains(departure.words)) continue;
    }
    const MatrixFit fit =
        formula.input == passed.input ? test.fit(formula) : MatrixTest(step, formula).fit(formula);
    const std::lock_guard lock(mutex_);
    if (!fit.passes()) variants_[variant].ruled_out.insert(departure.words);
  }
}

void MatrixVerdict::keep_failure(MatrixStep step, const MatrixFit& fit) {
  ++summary_.wrong;
  const std::tuple key{step.iteration, step.grad.size(), step.tensor.name};
  failures_.emplace(key, std::pair{std::move(step), fit});
  if (failures_.size() <= kFailuresKept) return;
  // The last step keeps a place, since a first step's momentum has the lowest rank.
  const auto last = std::prev(failures_.end());
  const bool is_later = std::get<0>(last->first) > std::get<0>(std::prev(last)->first);
  failures_.erase(is_later ? std::prev(last) : last);
}

void MatrixVerdict::add_fault(const Failure& place, std::string_view cause) {
  const auto order = [](const Failure& of) { return std::tie(of.step, of.rank, of.tensor); };
  const std::lock_guard lock(mutex_);
  if (!first_fault_ || order(place) < order(first_fault_->first)) first_fault_ = {place, cause};
}

MatrixVerdict::Summary MatrixVerdict::summary() const {
  Summary summary = summary_;
  if (failures_.empty() && first_fault_) {
    ++summary.wrong;
    summary.worst = kInfinity;
    summary.failure = first_fault_->first;
    summary.reason = "the weights do not get an update of Muon's";
    summary.cause = first_fault_->second;
  }
  if (failures_.empty()) return summary;
  const auto& [step, fit] = failures_.begin()->second;
  const auto [test, meaning] = failed_test(fit);
  summary.failure = {step.iteration, step.rank, step.tensor.name, kWholeTensor,
                     test,           0,         fit.worst(),      1};
  summary.reason = fmt::format("{}, in {} of {}", meaning, summary.wrong,
                               counted(summary.judged, "whole tensor"));
  std::vector<const MatrixStep*> steps;
  steps.reserve(failures_.size());
  for (const auto& entry : failures_) steps.push_back(&entry.second.first);
  summary.cause = matrix_cause(steps);
  return summary;
}

bool MatrixVerdict::add_gaps(const std::string& variant, const std::vector<std::string>& tensors,
                             Findings& findings) const {
  const std::string update = "Muon's update of " + tensors_in_words(tensors);
  const auto found = variants_.find(variant);
  if (found == variants_.end()) {
    const std::string why =
        untestable_.empty() ? "no step has all of one of them" : std::string(*untestable_.begin());
    findings.add(not_checked(update, why));
    return false;
  }
  std::set<std::string_view> open;
  for (const auto& [words, aspect] : found->second.tried) {
    if (!found->second.ruled_out.contains(words)) open.insert(aspect);
  }
  if (open.contains(kSizeAspect)) {
    findings.add(not_checked(update, "it is too small to show in the weights"));
    return false;
  }
  if (!open.empty())
    findings.add(
        not_verified(fmt::format("Muon's {}", fmt::join(open, ", ")),
                     "at the rank, size and precision of these matrices, a wrong one would "
                     "pass too"));
  return true;
}

void MatrixVerdict::add_warnings(Findings& findings) const {
  if (collapsed_.empty()) return;
  findings.warnings.push_back(
      fmt::format("the momentum of {} has a norm below Muon's eps, so its update shrinks with it",
                  tensors_in_words({collapsed_.begin(), collapsed_.end()})));
}

}  // namespace optbench::verify
