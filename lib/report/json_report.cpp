#include "lib/report/json_report.h"

#include "lib/core/io/json.h"
#include "lib/core/text.h"
#include "lib/report/checkpoint_json.h"
#include "lib/report/environment.h"
#include "lib/report/saved_report.h"
#include "lib/report/terminal/failure_text.h"
#include "lib/report/terminal/format_ranking.h"
#include "lib/report/terminal/recipe_report.h"
#include "lib/report/timeline.h"
#include "lib/report/timing_json.h"
#include "lib/run/scope.h"
#include "lib/subject/faults/fault.h"

namespace optbench::report {
namespace {

using verify::Status;

Document failure_json(const verify::Failure& failure) {
  Document result{{"step", failure.step},
                  {"rank", failure.rank},
                  {"tensor", text_or_null(failure.tensor)},
                  {"index", failure.has_index() ? Document(failure.index) : Document()},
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
  if (!check.cause.empty()) result["cause"] = check.cause;
  if (!check.other_faults.empty()) result["also"] = check.other_faults;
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

void add_whole_drift(const verify::Drift& drift, Document& into) {
  add_drift(drift.overall, into);
  for (const auto& [step, error] : drift.curve)
    into["drift_curve"].push_back({{"step", step}, {"update_error", number(error)}});
  Document& tensors = into["per_tensor"] = Document::array();
  for (const auto& [name, metrics] : drift.tensors) {
    tensors.push_back({{"name", name}});
    add_drift(metrics, tensors.back());
  }
}

Document metrics_json(const run::CaseResult& result) {
  const verify::Findings& findings = result.findings;
  const workload::Model* model = result.test->model.get();
  const verify::Coverage size =
      model == nullptr ? findings.coverage.value_or(verify::Coverage{})
                       : verify::Coverage{std::ssize(model->tensors), model->elements()};
  Document metrics{
      {"elements", size.elements}, {"tensors", size.tensors}, {"wall_seconds", result.seconds}};
  if (result.status == Status::error || findings.checks.empty() || result.checkpoint)
    return metrics;
  if (!result.allocated_bytes.empty()) metrics["allocated_bytes"] = result.allocated_bytes;
  if (model == nullptr) {
    metrics["coverage"] =
        size.elements == 0 ? 1
                           : static_cast<double>(size.saved) / static_cast<double>(size.elements);
  } else {
    metrics["state_bytes_per_param"] = result.state_bytes_per_element;
  }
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
  if (findings.drift) add_whole_drift(*findings.drift, metrics);
  return metrics;
}

Document drift_run_json(const verify::DriftRun& run) {
  Document result{{"grads", run.grads},
                  {"steps", run.steps},
                  {"elements", run.elements},
                  {"probe", run.is_probe},
                  {"status", name_of(run.check.status)},
                  {"decided", run.decided},
                  {"safe_up_to", run.safe_up_to ? Document(*run.safe_up_to) : Document()},
                  {"update_error", number(run.drift.overall.update_error)}};
  if (run.resampled_from > 0) result["resampled_from"] = run.resampled_from;
  if (run.has_constant_lr) result["constant_lr"] = true;
  // The case's own run has the rest in its metrics.
  if (run.is_probe) add_whole_drift(run.drift, result);
  return result;
}

Document trace_json(const subject::Trace& trace) {
  return {{"trace", trace.place().string()},      {"optimizer", name_of(trace.algorithm)},
          {"steps", trace.files().size()},        {"first_step", trace.first_step()},
          {"last_step", trace.last_step()},       {"world", trace.world_size},
          {"variants", trace.declared.declared()}};
}

Document config_of(const run::CaseResult& result) {
  if (result.checkpoint) return checkpoint_json(*result.checkpoint);
  return result.recorded != nullptr ? trace_json(*result.recorded)
                                    : config_json(result.resolved, result.test->config);
}

Document fault_json(const subject::Fault& fault, const run::FaultOutcome& outcome) {
  return {{"name", fault.name},
          {"mechanism", fault.mechanism},
          {"recreated_from", fault.report},
          {"check", fault.check},
          {"caught", outcome.is_caught},
          {"control", name_of(outcome.control)},
          {"usual_test_sees", outcome.usual_test_sees}};
}

Document ranked_json(const FormatRanking::Entries& entries) {
  Document list = Document::array();
  for (const FormatRanking::Entry& entry : entries) {
    list.push_back({{"format", entry.label},
                    {"state_bytes_per_param", entry.result->state_bytes_per_element},
                    {"update_error", number(entry.update_error)},
                    {"safe", entry.is_safe}});
  }
  return list;
}

Document ranking_json(const FormatRanking& ranking) {
  Document result{{"trace", ranking.trace},
                  {"formats", ranked_json(ranking.overall)},
                  {"tensors", Document::array()}};
  for (size_t index = 0; index < ranking.overall.size(); ++index)
    result["formats"][index]["id"] = ranking.overall[index].result->test->id;
  for (const auto& [name, entries] : ranking.tensors)
    result["tensors"].push_back({{"name", name}, {"formats", ranked_json(entries)}});
  return result;
}

}  // namespace

Document config_json(const suite::AxisValues& values, const suite::CaseConfig& typed) {
  Document config = Document::object();
  for (const suite::Axis& axis : suite::axes()) {
    if (!axis.sets.empty()) continue;
    const std::string& value = values.at(axis.name);
    if (axis.section == suite::kSubjectRules && value == axis.fallback && !axis.matters(typed))
      continue;
    const bool literal = axis.domain.type == suite::ValueType::boolean ||
                         (axis.domain.type == suite::ValueType::number && parse_real(value));
    config[axis.name] = literal ? Document::parse(value) : Document(value);
  }
  config["world"] = typed.mesh.world();
  return config;
}

Document dropped_json(const suite::Selection& selection) {
  auto dropped = Document::array();
  for (const auto& [reason, count] : selection.dropped)
    dropped.push_back({{"reason", reason}, {"count", count}});
  return dropped;
}

Document case_json(const run::CaseResult& result) {
  Document entry{{"id", result.test->id},
                 {"suite", result.test->suite},
                 {"config", config_of(result)},
                 {"status", name_of(result.status)}};
  if (!result.reason.empty()) entry["reason"] = result.reason;
  if (result.status == Status::skip && result.has_no_verdict) entry["no_verdict"] = true;
  if (!result.started) entry["finished"] = false;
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
  if (!result.findings.formula.empty()) entry["formula"] = result.findings.formula;
  if (result.fault) entry["fault"] = fault_json(*result.test->config.fault, *result.fault);
  if (result.test->model && !result.test->model->left_out.empty())
    entry["left_out"] = result.test->model->left_out;
  entry["checks"] = Document::array();
  for (const verify::CheckResult& check : result.findings.checks)
    entry["checks"].push_back(check_json(check));
  entry["metrics"] = metrics_json(result);
  if (result.recorded != nullptr) {
    if (Document timeline = timeline_json(*result.recorded, result.findings); !timeline.is_null())
      entry["timeline"] = std::move(timeline);
  }
  if (result.checkpoint) entry["saved_tensors"] = saved_tensors_json(*result.checkpoint);
  for (const verify::DriftRun& run : result.findings.drift_runs)
    entry["drift_runs"].push_back(drift_run_json(run));
  if (result.timing) add_timing(*result.timing, entry);
  if (result.test->config.has_ranks()) entry["exceptions"] = result.findings.exceptions;
  entry["warnings"] = result.findings.warnings;
  const run::Scope scope = run::scope_of(result);
  for (const auto& [key, texts] : {std::pair{"checked", &scope.checked},
                                   {"not_checked", &scope.unchecked},
                                   {"notes", &result.findings.notes},
                                   {"allowed", &result.findings.allowed}}) {
    if (!texts->empty()) entry[key] = *texts;
  }
  return entry;
}

Document report_head(const suite::Selection& selection) {
  Document report{{"format", "optbench-report"},
                  {"version", kReportVersion},
                  {"environment", current_environment()},
                  {"summary", nullptr},
                  {"exit_status", nullptr},
                  {"complete", nullptr},
                  {"dropped", dropped_json(selection)}};
  if (const std::optional<suite::Shard>& shard = selection.shard)
    report["shard"] = {{"index", shard->index},
                       {"count", shard->count},
                       {"sweep", shard->sweep},
                       {"others", shard->others}};
  add_recipe(selection, report);
  report["cases"] = Document::array();
  return report;
}

void sum_up(Document& report, bool strict) {
  run::Summary summary({});
  std::string gap = text_in(report, "incomplete");
  for (const Document& entry : report.at("cases")) {
    summary.add(status_in(entry), !member(entry, "warnings").empty(),
                member(entry, "no_verdict") == true);
    if (gap.empty() && member(entry, "finished") == false) gap = text_in(entry, "reason");
  }
  Document counts;
  for (const Status status : verify::kStatuses)
    counts[std::string(name_of(status))] = summary.count(status);
  run::ExitStatus status = exit_status(summary, strict);
  if (!gap.empty() && status == run::ExitStatus::passed) status = run::ExitStatus::no_verdict;
  report["summary"] = counts;
  report["exit_status"] = static_cast<int>(status);
  report["complete"] = gap.empty();
  if (strict) report["strict"] = true;
  if (!gap.empty()) report["incomplete"] = gap;
}

void add_rankings(const std::vector<run::CaseResult>& results, Document& report) {
  for (const FormatRanking& ranking : format_rankings(results))
    report["rankings"].push_back(ranking_json(ranking));
}

std::string report_text(const Document& report) { return to_json_text(report, 1) + "\n"; }

std::string as_in_json(const std::string& text) {
  return Document::parse(to_json_text(Document(text)));
}

std::string diff_json(const subject::Trace& first, const subject::Trace& second,
                      const verify::TraceDifference& difference) {
  Document report{{"format", "optbench-diff"},
                  {"version", 1},
                  {"traces", {trace_json(first), trace_json(second)}},
                  {"changed", name_of(difference.kind)},
                  {"first", difference.first ? failure_json(*difference.first) : Document()},
                  {"explanation", text_or_null(difference.explanation)},
                  {"steps", difference.steps},
                  {"compared", difference.compared},
                  {"complete", difference.is_complete},
                  {"warnings", difference.warnings},
                  {"verdict", name_of(difference.verdict())}};
  if (const std::optional<verify::Equivalence>& found = difference.equivalence) {
    report["finding"] = found->finding;
    report["factor"] = found->factor ? number(*found->factor) : Document();
    report["tensors"] = found->tensors;
    report["gradients"] = Document::array();
    for (const verify::Equivalence::Step& step : found->steps)
      report["gradients"].push_back(
          {{"step", step.step}, {"distance", number(step.distance)}, {"limit", step.limit}});
  }
  return report_text(report);
}

}  // namespace optbench::report
