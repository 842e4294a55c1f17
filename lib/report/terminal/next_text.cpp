#include "lib/report/terminal/next_text.h"

#include <fmt/format.h>

#include <algorithm>

#include "lib/verify/check_table.h"

namespace optbench::report {
namespace {

using verify::Examined;
using verify::NextStep;

Examined examined_by(const run::CaseResult& result) {
  if (!run::is_of_files(result)) return Examined::run;
  return result.tested && result.tested->backend == "trace" ? Examined::trace
                                                            : Examined::checkpoint;
}

// A stored result has its settings only as text.
bool sets_axis(const run::CaseResult& result, const char* axis) {
  const auto found = result.resolved.find(axis);
  return found != result.resolved.end() && found->second != suite::find_axis(axis)->fallback;
}

std::vector<NextStep> steps_after_failure(const run::CaseResult& result) {
  if (sets_axis(result, "fault"))
    return {
        {"these settings may not suit the fault. optbench run faults plants each with settings "
         "that show it."}};
  const auto speaks_of = [](const verify::CheckResult& check, verify::Question question) {
    return check.status == verify::Status::fail &&
           verify::check_named(check.name).question == question;
  };
  const std::vector<verify::CheckResult>& checks = result.findings.checks;
  const bool has_wrong_update = std::ranges::any_of(
      checks, [&](const auto& check) { return speaks_of(check, verify::Question::update); });
  const bool has_wrong_gradient = std::ranges::any_of(checks, [](const auto& check) {
    return check.name == "gradient" && check.status == verify::Status::fail;
  });
  std::vector<NextStep> steps;
  const auto add = [&](NextStep step) {
    if (!step.remedy.empty() && std::ranges::find(steps, step) == steps.end())
      steps.push_back(std::move(step));
  };
  for (const verify::CheckResult& check : checks) {
    // A wrong update drifts in any format, so wider ones would be the wrong advice.
    if (check.status != verify::Status::fail ||
        (has_wrong_update && speaks_of(check, verify::Question::precision)))
      continue;
    if (!check.expectation.empty()) {
      add({"if the check should now pass, take its xfail entry out of the suite."});
      continue;
    }
    const NextStep step = verify::next_step(check.name, check.cause, examined_by(result));
    // A gradient that is not reduced also spoils the norm and the replicas, which need no mending.
    if (!has_wrong_gradient || !step.declaration.empty() ||
        (check.name != "grad_norm" && check.name != "replicas"))
      add(step);
    for (const std::string& other : check.other_faults)
      add(verify::next_step(check.name, other, examined_by(result)));
  }
  if (steps.empty()) add({"run the repro command, to see whether the case also fails alone."});
  return steps;
}

const char* remedy_for_error(const run::CaseResult& result) {
  if (!result.started) return "run the same command with --resume, which keeps the finished cases.";
  if (run::is_of_files(result))
    return "check that every rank wrote into this one folder and that no file was lost, and then "
           "record the job again.";
  if (sets_axis(result, "subject"))
    return "mend what the subject's message names. If Python cannot import a package, install it, "
           "or name an interpreter that has it with --subject-python.";
  return "mend what the message names. For too little memory, try --layers or --low-memory; for a "
         "missing GPU, see optbench info; and for a rank that is only slow, raise --timeout.";
}

const char* remedy_for_no_verdict(Examined examined) {
  if (examined == Examined::checkpoint)
    return "check a later checkpoint that holds the optimizer's state, or run the job under "
           "optbench watch, which judges its steps as they happen.";
  if (examined == Examined::trace)
    return "record the job again with what the reason lacks. optbench.describe() tells the "
           "recorder of an optimizer that it does not know, and optbench watch --steps picks other "
           "steps, such as some after the warm-up.";
  return "change the setting that the reason names, and run the case again. optbench run "
         "--help-all explains each.";
}

}  // namespace

std::string next_text(const NextStep& step, LayOut lay_out) {
  std::string text = lay_out("  next: ", step.remedy);
  if (step.declaration.empty()) return text;
  return text + lay_out("    or: ", "if that is meant, pass " + step.declaration);
}

std::string next_text(const run::CaseResult& result, LayOut lay_out) {
  if (result.status == verify::Status::error) return lay_out("  next: ", remedy_for_error(result));
  if (result.status == verify::Status::skip && result.has_no_verdict)
    return lay_out("  next: ", remedy_for_no_verdict(examined_by(result)));
  if (result.status != verify::Status::fail) return "";
  std::string text;
  for (const NextStep& step : steps_after_failure(result)) text += next_text(step, lay_out);
  return text;
}

}  // namespace optbench::report
