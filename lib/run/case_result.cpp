#include "lib/run/case_result.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "lib/suite/timed_checks.h"
#include "lib/verify/check_table.h"

namespace optbench::suite {
namespace {

void apply_expectation(const Case& test, verify::CheckResult& check) {
  const auto expected =
      std::find_if(test.expected_failures.begin(), test.expected_failures.end(),
                   [&](const ExpectedFailure& rule) { return rule.check == check.name; });
  if (expected == test.expected_failures.end()) return;
  check.expectation = expected->reason;
  if (check.status == Status::fail) {
    check.status = Status::xfail;
  } else if (check.status == Status::pass && !expected->may_pass && !test.config.is_foreign()) {
    // Another subject may have other formats, and need not fail as these do.
    check.status = Status::fail;
    check.reason = fmt::format("it passed, but the suite expects it to fail: {}", expected->reason);
  }
}

// A lossy format is not meant to equal FP32, nor has one rank a layout. Where such a check does not
// run, nothing went unseen.
bool applies_by_itself(const std::string& name) {
  return name == "fp32" || name == "rounding" || name == "topology" || name == "replicas";
}

// A pass says which questions were never put.
void note_absent_checks(CaseResult& result) {
  const Case& test = *result.test;
  verify::Findings& findings = result.findings;
  const auto ran = [&](const std::string& name) {
    return std::any_of(findings.checks.begin(), findings.checks.end(),
                       [&](const auto& check) { return check.name == name; });
  };
  if (!ran("step"))
    findings.warnings.emplace_back(
        "step not checked: terms that are too small to show go unnoticed");
  if (test.config.mesh.world() > 1 && !ran("replicas"))
    findings.warnings.emplace_back(
        "replicas not checked: only one copy of each value was judged, and no gathered parameter");
  for (const ExpectedFailure& expected : test.expected_failures) {
    if (!ran(expected.check) && !test.config.is_foreign())
      findings.warnings.push_back(fmt::format("{} did not run, and is expected to fail: {}",
                                              expected.check, expected.reason));
  }
  if (test.values.at("checks") == "all") return;
  for (const std::string& name : test.config.checks.names) {
    if (ran(name)) continue;
    verify::CheckResult& skipped = findings.checks.emplace_back();
    skipped.name = name;
    skipped.kind = verify::check_named(name).kind;
    skipped.reason = fmt::format("it needs {}", verify::check_named(name).needs);
    if (!applies_by_itself(name))
      findings.warnings.push_back(fmt::format("{} not checked: {}", name, skipped.reason));
  }
}

// Where the run was to answer a question and could not, the checks that passed are no verdict.
void note_open_question(CaseResult& result) {
  const Case& test = *result.test;
  verify::Findings& findings = result.findings;
  const bool has_diverged = findings.non_finite_weights > 0 ||
                            (findings.training && !std::isfinite(findings.training->final_loss));
  if (has_diverged && !has_edge_values(test.config))
    findings.no_verdict = "the run diverged, so the checks compared values that are not finite";
  const bool are_named = test.values.at("checks") != "all";
  for (const verify::CheckResult& check : findings.checks) {
    const bool is_asked = (are_named && !applies_by_itself(check.name)) ||
                          check.name == "convergence" ||
                          (check.name == "drift" && (test.config.replay || test.config.steps == 0));
    if (check.status == Status::skip && is_asked)
      findings.no_verdict = fmt::format("{} not checked: {}", check.name, check.reason);
  }
}

}  // namespace

std::string cause_of(const std::exception& error) {
  return dynamic_cast<const std::bad_alloc*>(&error) == nullptr ? error.what() : "out of memory";
}

void settle_verdict(CaseResult& result) {
  result.findings.warnings.insert(result.findings.warnings.end(), result.test->warnings.begin(),
                                  result.test->warnings.end());
  std::vector<verify::CheckResult>& checks = result.findings.checks;
  for (verify::CheckResult& check : checks) {
    apply_expectation(*result.test, check);
    if (check.status == Status::skip) {
      result.findings.warnings.push_back(
          fmt::format("{} not checked: {}", check.name, check.reason));
    }
  }
  // A benchmark claims no more than that the kernel is right.
  if (!result.test->is_timed) {
    note_absent_checks(result);
    note_open_question(result);
  }
  status_from_checks(result);
}

void status_from_checks(CaseResult& result) {
  const std::vector<verify::CheckResult>& checks = result.findings.checks;
  for (const Status status : {Status::fail, Status::xfail}) {
    const auto has_status = [&](const auto& check) { return check.status == status; };
    // A failure with no known cause is often what follows from another check's.
    auto found = std::find_if(checks.begin(), checks.end(), [&](const auto& check) {
      return has_status(check) &&
             (result.recorded == nullptr || check.cause != verify::kNoKnownCause);
    });
    if (found == checks.end()) found = std::find_if(checks.begin(), checks.end(), has_status);
    if (found == checks.end()) continue;
    result.status = status;
    result.reason = fmt::format("{}: {}", found->name,
                                status == Status::fail ? found->reason : found->expectation);
    if (status == Status::fail && !found->cause.empty()) result.reason += ": " + found->cause;
    return;
  }

  const bool saw_update = std::any_of(checks.begin(), checks.end(), [](const auto& check) {
    return check.status == Status::pass && verify::check_named(check.name).sees_update;
  });
  result.reason = result.findings.no_verdict;
  if (!saw_update && result.reason.empty())
    result.reason = "none of the chosen checks could judge the update";
  result.has_no_verdict = !result.reason.empty();
  result.status = result.has_no_verdict ? Status::skip : Status::pass;
}

Summary::Summary(const std::vector<CaseResult>& results) {
  for (const CaseResult& result : results) {
    ++counts.at(static_cast<size_t>(result.status));
    if (!result.findings.warnings.empty()) ++warned;
    if (result.status == Status::skip && result.has_no_verdict) ++without_verdict;
  }
}

ExitStatus exit_status(const Summary& summary, bool strict) {
  if (summary.count(Status::fail) > 0) return ExitStatus::failed;
  const bool judged = summary.count(Status::pass) + summary.count(Status::xfail) > 0;
  const bool doubtful = summary.warned > 0 || summary.count(Status::skip) > 0;
  if (!judged || summary.count(Status::error) + summary.without_verdict > 0 || (strict && doubtful))
    return ExitStatus::no_verdict;
  return ExitStatus::passed;
}

}  // namespace optbench::suite
