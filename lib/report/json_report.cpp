#include "lib/report/json_report.h"

#include <cmath>

#include "lib/core/json.h"
#include "lib/core/text.h"
#include "lib/report/config_json.h"
#include "lib/report/failure_text.h"

namespace optbench::report {
namespace {

using Document = nlohmann::ordered_json;
using verify::Status;

// JSON has no way to write a number that is not finite.
Document number(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  return value;
}

Document text_or_null(const std::string& text) {
  return text.empty() ? Document() : Document(text);
}

Document environment_json(const Environment& environment) {
  return {{"optbench", environment.version},
          {"time", environment.time},
          {"compiler", environment.compiler},
          {"system", environment.system},
          {"processor", environment.processor},
          {"cores", environment.cores},
          {"isas", environment.isas},
          {"cuda_build", text_or_null(environment.cuda_build)},
          {"cuda_problem", text_or_null(environment.cuda_problem)},
          {"gpu", text_or_null(environment.gpu)},
          {"mpi", text_or_null(environment.mpi)},
          {"processes", environment.processes}};
}

Document failure_json(const verify::Failure& failure) {
  Document result{{"step", failure.step},
                  {"rank", failure.rank},
                  {"tensor", text_or_null(failure.tensor)},
                  {"index", failure.tensor.empty() ? Document() : Document(failure.index)},
                  {"state", failure.state},
                  {"expected", number(failure.expected)},
                  {"expected_hex", hexadecimal(failure.expected)},
                  {"actual", number(failure.actual)},
                  {"actual_hex", hexadecimal(failure.actual)}};
  if (failure.bound) result["bound"] = number(*failure.bound);
  if (failure.against) result["against_rank"] = *failure.against;
  return result;
}

Document check_json(const verify::CheckResult& check) {
  Document result{{"name", check.name},
                  {"kind", check.kind},
                  {"status", name_of(check.status)},
                  {"value", number(check.value)},
                  {"limit", number(check.limit)},
                  {"compared", check.compared}};
  if (!check.reason.empty()) result["reason"] = check.reason;
  if (!check.expectation.empty()) result["expected_to_fail"] = check.expectation;
  if (check.failure) result["failure"] = failure_json(*check.failure);
  return result;
}

void add_drift(const verify::DriftMetrics& drift, Document& into) {
  into["update_error"] = number(drift.update_error);
  for (const auto& [state, causes] : drift.causes) {
    Document& entry = into["causes"][state];
    entry = {{"stalled", causes.stalled},
             {"underflowed", causes.underflowed},
             {"saturated", causes.saturated}};
    if (causes.bias) entry["bias"] = number(*causes.bias);
  }
}

Document metrics_json(const suite::CaseResult& result) {
  const verify::Findings& findings = result.findings;
  Document metrics{{"elements", result.test->model->elements()},
                   {"tensors", result.test->model->tensors.size()},
                   {"wall_seconds", result.seconds}};
  if (result.status == Status::error || result.allocated_bytes.empty()) return metrics;
  metrics["allocated_bytes"] = result.allocated_bytes;
  metrics["state_bytes_per_param"] = result.state_bytes_per_element;
  metrics["skipped_steps"] = findings.skipped_steps;
  metrics["clipped_steps"] = findings.clipped_steps;
  metrics["non_finite_weights"] = findings.non_finite_weights;
  if (findings.first_grad_norm) metrics["grad_norm"] = number(*findings.first_grad_norm);
  metrics["final_loss_scale"] = findings.final_loss_scale;
  if (const std::optional<verify::Training>& training = findings.training) {
    metrics["loss"] = number(training->first_loss);
    metrics["final_loss"] = number(training->final_loss);
    metrics["loss_gap"] = number(training->loss_gap);
    for (const verify::LossPoint& point : training->curve) {
      metrics["loss_curve"].push_back({{"step", point.step},
                                       {"loss", number(point.loss)},
                                       {"unquantised", number(point.unquantised)}});
    }
  }
  if (!findings.drift) return metrics;
  add_drift(findings.drift->overall, metrics);
  for (const auto& [step, error] : findings.drift->curve) {
    metrics["drift_curve"].push_back({{"step", step}, {"update_error", number(error)}});
  }
  Document& tensors = metrics["per_tensor"] = Document::array();
  for (const auto& [name, drift] : findings.drift->tensors) {
    tensors.push_back({{"name", name}});
    add_drift(drift, tensors.back());
  }
  return metrics;
}

Document case_json(const suite::CaseResult& result) {
  Document entry{{"id", result.test->id},
                 {"suite", result.test->suite},
                 {"config", config_json(result.resolved, result.test->config)},
                 {"status", name_of(result.status)}};
  if (!result.reason.empty()) entry["reason"] = result.reason;
  entry["tested"] = nullptr;
  if (result.tested) {
    entry["tested"] = {{"subject", result.tested->subject},
                       {"backend", result.tested->backend},
                       {"device", result.tested->device},
                       {"isa", result.tested->isa},
                       {"communicator", result.tested->communicator}};
  }
  entry["digest"] = text_or_null(result.digest.value_or(""));
  entry["repro"] = result.repro;
  if (!result.trace.empty()) entry["trace"] = result.trace.string();
  if (!result.test->model->left_out.empty()) entry["left_out"] = result.test->model->left_out;
  entry["checks"] = Document::array();
  for (const verify::CheckResult& check : result.findings.checks)
    entry["checks"].push_back(check_json(check));
  entry["metrics"] = metrics_json(result);
  if (result.test->config.has_ranks()) entry["exceptions"] = result.findings.exceptions;
  entry["warnings"] = result.findings.warnings;
  return entry;
}

}  // namespace

std::string json_report(const Environment& environment, const suite::Selection& selection,
                        const std::vector<suite::CaseResult>& results,
                        suite::ExitStatus exit_status) {
  Document report{{"format", "optbench-report"},
                  {"version", 1},
                  {"environment", environment_json(environment)}};
  const suite::Summary summary(results);
  for (const Status status :
       {Status::pass, Status::fail, Status::xfail, Status::skip, Status::error}) {
    report["summary"][std::string(name_of(status))] = summary.count(status);
  }
  report["exit_status"] = static_cast<int>(exit_status);
  report["dropped"] = dropped_json(selection);
  report["cases"] = Document::array();
  for (const suite::CaseResult& result : results) report["cases"].push_back(case_json(result));
  return to_json_text(report, 1) + "\n";
}

}  // namespace optbench::report
