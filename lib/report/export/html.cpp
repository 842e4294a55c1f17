#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "lib/core/io/json.h"
#include "lib/core/text.h"
#include "lib/report/export/exports.h"
#include "lib/report/export/page.h"
#include "lib/report/terminal/failure_text.h"
#include "lib/report/terminal/next_text.h"
#include "lib/run/drift_verdict.h"

namespace optbench::report {
namespace {

constexpr size_t kWorstTensors = 5;

// The browser breaks its lines.
std::string unwrapped(std::string_view lead, std::string_view text) {
  return fmt::format("{}{}\n", lead.substr(2), printable(text));
}

Document worst_tensors_of(const run::CaseResult& result) {
  Document list = Document::array();
  const verify::Drift* drift = run::telling_drift(result.findings);
  if (drift == nullptr) return list;
  auto tensors = drift->tensors;
  const auto badness = [](const auto& tensor) {
    return std::isnan(tensor.second.update_error) ? HUGE_VAL : tensor.second.update_error;
  };
  std::ranges::stable_sort(tensors, std::greater(), badness);
  tensors.resize(std::min(tensors.size(), kWorstTensors));
  for (const auto& [name, metrics] : tensors)
    list.push_back(Document::array({printable(name), number(metrics.update_error)}));
  return list;
}

// In the order of the first case that has them.
std::vector<std::string> varying_axes(const SavedReport& report) {
  std::vector<std::string> names;
  std::map<std::string, std::set<std::string>> values;
  for (size_t index = 0; index < report.results().size(); ++index) {
    for (const auto& item : report.entry(index).at("config").items()) {
      std::set<std::string>& seen = values[item.key()];
      if (seen.empty()) names.push_back(item.key());
      seen.insert(report.results()[index].resolved.at(item.key()));
    }
  }
  std::erase_if(names, [&](const std::string& name) { return values[name].size() < 2; });
  return names;
}

// The timeline has only numbers, so it goes to the page as it is.
void add_timeline(const Document& entry, const run::CaseResult& result, Document& test) {
  if (!member(entry, "timeline").is_object()) return;
  test["timeline"] = entry.at("timeline");
  test["failed_steps"] = Document::array();
  for (const verify::CheckResult& check : result.findings.checks) {
    if (check.status == verify::Status::fail && check.failure)
      test["failed_steps"].push_back(Document::array({printable(check.name), check.failure->step}));
  }
}

void add_saved_tensors(const Document& entry, Document& test) {
  for (const Document& tensor : member(entry, "saved_tensors")) {
    if (!tensor.is_object()) continue;
    Document shown = tensor;
    shown["name"] = printable(scalar_text(member(tensor, "name")));
    test["saved_tensors"].push_back(std::move(shown));
  }
}

Document page_case(const Document& entry, const run::CaseResult& result,
                   const std::vector<std::string>& axes) {
  Document test{{"id", printable(result.test->id)},   {"suite", printable(result.test->suite)},
                {"status", name_of(result.status)},   {"reason", printable(result.reason)},
                {"repro", printable(result.repro)},   {"finished", result.started},
                {"axes", Document::array()},          {"warnings", Document::array()},
                {"tensors", worst_tensors_of(result)}};
  for (const std::string& axis : axes)
    test["axes"].push_back(result.resolved.contains(axis) ? printable(result.resolved.at(axis))
                                                          : "-");
  for (const std::string& warning : result.findings.warnings)
    test["warnings"].push_back(printable(warning));
  if (result.status == verify::Status::fail || result.status == verify::Status::error)
    test["details"] = failure_details(result, &unwrapped) + next_text(result, &unwrapped);
  if (result.tested) test["tested"] = printable(tested_text(result));
  const Document& metrics = entry.at("metrics");
  for (const char* key : {"state_bytes_per_param", "seconds_per_step", "params_per_second",
                          "roofline_fraction", "relative_speed"}) {
    if (metrics.contains(key)) test[key] = metrics.at(key);
  }
  if (const verify::Drift* drift = run::telling_drift(result.findings)) {
    test["update_error"] = number(drift->overall.update_error);
    for (const auto& [step, error] : drift->curve)
      test["drift"].push_back(Document::array({step, number(error)}));
  }
  if (const verify::DriftRun* run = run::deciding_drift_run(result.findings))
    test["drift_run"] = run::describe_drift_run(*run);
  for (const Document& point : member(metrics, "loss_curve"))
    test["loss"].push_back(Document::array(
        {member(point, "step"), member(point, "loss"), member(point, "unquantised")}));
  add_timeline(entry, result, test);
  add_saved_tensors(entry, test);
  for (const verify::CheckResult& check : result.findings.checks) {
    if (check.name != "drift") continue;
    test["drift_limit"] = number(check.limit);
    test["drift_unjudged"] = check.status == verify::Status::skip && check.compared > 0;
  }
  return test;
}

}  // namespace

std::string html_page(const SavedReport& report) {
  const std::vector<std::string> axes = varying_axes(report);
  Document data{{"axes", axes}, {"cases", Document::array()}};
  for (const char* key : {"environment", "exit_status", "incomplete", "comparison", "shard"})
    data[key] = member(report.document(), key);
  if (data["incomplete"].is_string()) data["incomplete"] = printable(report.gap());
  for (size_t index = 0; index < member(data["comparison"], "differences").size(); ++index) {
    for (Document& text : data["comparison"]["differences"][index]) {
      if (text.is_string()) text = printable(text.get<std::string>());
    }
  }
  if (data["shard"].is_object()) data["shard"].erase("others");
  for (size_t index = 0; index < report.results().size(); ++index)
    data["cases"].push_back(page_case(report.entry(index), report.results()[index], axes));
  // With no "<", nothing in it can end the script. The page shows it through textContent alone.
  std::string json;
  for (const char letter : to_json_text(data))
    json += letter == '<' ? std::string("\\u003c") : std::string(1, letter);
  return fmt::format(R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>optbench report</title>
<style>
{}</style>
<noscript>This page draws itself with JavaScript. Its exit status is {}.</noscript>
<main></main>
<script type="application/json" id="report">{}</script>
<script>
{}</script>
</html>
)",
                     page_style(),
                     member(report.document(), "exit_status") == 0 ? "0: all passed" : "not 0",
                     json, page_script());
}

}  // namespace optbench::report
