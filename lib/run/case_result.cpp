#include "lib/run/case_result.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "lib/suite/timed_checks.h"
#include "lib/verify/check_table.h"

namespace optbench::run {
namespace {

void apply_expectation(const Case& test, verify::CheckResult& check) {
  const suite::ExpectedFailure* expected = test.expected_failure(check.name);
  if (expected == nullptr) return;
  check.expectation = expected->reason;
  if (check.status == Status::fail) {
    check.status = Status::xfail;
  } else if (check.status == Status::pass && !expected->may_pass &&
             test.config.promises().asked_formats) {
    // A subject that chooses its own formats need not fail as the suite's formats do.
    check.status = Status::fail;
    check.reason = fmt::format("it passed, but the suite expects it to fail: {}", expected->reason);
  }
}

// A check that --checks names, and that did not run, is listed as a skip.
void note_named_check(const verify::CheckSpec& spec, CaseResult& result) {
  const std::string name(spec.name);
  const std::string_view lacking = spec.lacks(result.facts);
  // A check that runs unasked gives no result for a subject that reports no such value.
  if (result.findings.find(name) != nullptr || spec.is_forced(result.facts)) return;
  verify::CheckResult& skipped = result.findings.checks.emplace_back(verify::judge(name, 0, 0, 0));
  if (!lacking.empty()) skipped.reason = fmt::format("it needs {}", lacking);
  if (!spec.is_moot_elsewhere) result.findings.add(verify::not_checked(name, skipped.reason));
}

// A pass says which questions were never put.
void note_absent_checks(CaseResult& result) {
  const Case& test = *result.test;
  verify::Findings& findings = result.findings;
  if (findings.find("step") == nullptr)
    findings.add(verify::not_checked("step", "terms that are too small to show go unnoticed"));
  if (result.facts.has_several_ranks && findings.find("replicas") == nullptr)
    findings.add(verify::not_checked(
        "replicas", "only one copy of each value was judged, and no gathered parameter"));
  for (const suite::ExpectedFailure& expected : test.expected_failures) {
    if (findings.find(expected.check) == nullptr && test.config.promises().asked_formats)
      findings.warnings.push_back(fmt::format("{} did not run, and is expected to fail: {}",
                                              expected.check, expected.reason));
  }
  if (test.values.at("checks") == "all") return;
  for (const std::string& name : test.config.checks.names)
    note_named_check(verify::check_named(name), result);
}

// Where the run was to answer a question and could not, the checks that passed are no verdict.
void note_open_question(CaseResult& result) {
  const Case& test = *result.test;
  verify::Findings& findings = result.findings;
  const bool has_diverged = findings.non_finite_weights > 0 ||
                            (findings.training && !std::isfinite(findings.training->final_loss));
  if (has_diverged && !suite::has_edge_values(test.config))
    findings.no_verdict =
        "the run diverged, so the checks compared values that are not finite; lower --lr, or widen "
        "the formats";
  const bool are_named = test.values.at("checks") != "all";
  for (const verify::CheckResult& check : findings.checks) {
    const bool is_asked = (are_named && !verify::check_named(check.name).is_moot_elsewhere) ||
                          check.name == "convergence" ||
                          (check.name == "drift" && (test.config.replay || test.config.steps == 0));
    if (check.status == Status::skip && is_asked)
      findings.no_verdict = verify::not_checked(check.name, check.reason).warning;
  }
}

}  // namespace

bool is_of_files(const CaseResult& result) {
  return result.tested &&
         (result.tested->backend == "trace" || result.tested->backend == "checkpoint");
}

std::string tested_text(const CaseResult& result) {
  if (!result.tested) return "";
  const subject::SubjectDescription& tested = *result.tested;
  if (is_of_files(result)) return fmt::format("a {} of {}", tested.backend, tested.subject);
  return fmt::format("{} on {} ({}, {})", tested.subject, tested.backend, tested.device,
                     tested.isa);
}

std::string cause_of(const std::exception& error) {
  return dynamic_cast<const std::bad_alloc*>(&error) == nullptr ? error.what() : "out of memory";
}

void settle_verdict(CaseResult& result) {
  result.findings.warnings.insert(result.findings.warnings.end(), result.test->warnings.begin(),
                                  result.test->warnings.end());
  std::vector<verify::CheckResult>& checks = result.findings.checks;
  for (verify::CheckResult& check : checks) {
    apply_expectation(*result.test, check);
    if (check.status == Status::skip)
      result.findings.add(verify::not_checked(check.name, check.reason));
  }
  // A benchmark claims no more than that the kernel is right.
  if (!result.test->is_timed) {
    note_absent_checks(result);
    note_open_question(result);
  }
  if (!result.test->why_no_verdict.empty())
    result.findings.no_verdict = result.test->why_no_verdict;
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
    return check.status == Status::pass && verify::check_named(check.name).sees_update();
  });
  result.reason = result.findings.no_verdict;
  if (!saw_update && result.reason.empty())
    result.reason = "none of the chosen checks could judge the update";
  result.has_no_verdict = !result.reason.empty();
  result.status = result.has_no_verdict ? Status::skip : Status::pass;
}

Summary::Summary(const std::vector<CaseResult>& results) {
  for (const CaseResult& result : results)
    add(result.status, !result.findings.warnings.empty(), result.has_no_verdict);
}

void Summary::add(Status status, bool has_warning, bool has_no_verdict) {
  ++counts.at(static_cast<size_t>(status));
  if (has_warning) ++warned;
  if (status == Status::skip && has_no_verdict) ++without_verdict;
}

ExitStatus exit_status(const Summary& summary, bool strict) {
  if (summary.count(Status::fail) > 0) return ExitStatus::failed;
  const bool judged = summary.count(Status::pass) + summary.count(Status::xfail) > 0;
  const bool doubtful = summary.warned > 0 || summary.count(Status::skip) > 0;
  if (!judged || summary.count(Status::error) + summary.without_verdict > 0 || (strict && doubtful))
    return ExitStatus::no_verdict;
  return ExitStatus::passed;
}

}  // namespace optbench::run
