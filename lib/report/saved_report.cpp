#include "lib/report/saved_report.h"

#include <fmt/format.h>

#include <set>

#include "lib/core/errors.h"
#include "lib/core/io/json.h"
#include "lib/core/io/user_text.h"
#include "lib/core/text.h"
#include "lib/report/timing_json.h"
#include "lib/suite/selection.h"

namespace optbench::report {
namespace {

using verify::Status;

constexpr size_t kMostReportBytes = size_t{2} << 30;

const Document& list_in(const Document& object, const char* key) {
  const Document& list = member(object, key);
  if (!list.is_null() && !list.is_array()) throw InputError(fmt::format("'{}' is not a list", key));
  return list;
}

verify::CheckResult check_in(const Document& saved) {
  verify::CheckResult check{saved.at("name"),
                            saved.at("kind"),
                            status_in(saved),
                            number_in(saved.at("value")),
                            number_in(saved.at("limit")),
                            saved.value("compared", int64_t{0}),
                            text_in(saved, "reason"),
                            std::nullopt,
                            text_in(saved, "expected_to_fail"),
                            text_in(saved, "cause")};
  for (const Document& text : list_in(saved, "also")) check.other_faults.push_back(text);
  if (const Document& place = member(saved, "failure"); !place.is_null()) {
    verify::Failure& failure = check.failure.emplace();
    failure = {
        place.at("step"),
        place.at("rank"),
        text_in(place, "tensor"),
        place.at("index").is_null() ? verify::kWholeTensor : place.at("index").get<int64_t>(),
        place.at("state"),
        number_in(place.at("expected")),
        number_in(place.at("actual")),
        std::nullopt};
    if (place.contains("bound")) failure.bound = number_in(place.at("bound"));
    if (place.contains("against_rank")) failure.against = place.at("against_rank").get<int>();
  }
  return check;
}

void require_comparison(const Document& comparison) {
  if (comparison.is_null()) return;
  text_in(comparison, "baseline");
  const int status = comparison.at("exit_status");
  if (status != 0 && status != 1 && status != 3)
    throw InputError("its comparison has no exit status");
  for (const char* key : {"cases", "digests", "timings"}) {
    if (!comparison.at("compared").at(key).is_number_integer())
      throw InputError("its comparison has no counts");
  }
  for (const Document& found : list_in(comparison, "differences")) {
    for (const char* key : {"verdict", "topic", "id", "text", "repro"}) {
      if (!found.at(key).is_null() && !found.at(key).is_string())
        throw InputError(fmt::format("a difference's '{}' is not text", key));
    }
  }
}

verify::Drift drift_in(const Document& saved) {
  verify::Drift drift;
  drift.overall.update_error = number_in(saved.at("update_error"));
  for (const Document& tensor : list_in(saved, "per_tensor"))
    drift.tensors.push_back({tensor.at("name"), {number_in(tensor.at("update_error")), {}}});
  for (const Document& point : list_in(saved, "drift_curve"))
    drift.curve.emplace_back(point.at("step"), number_in(point.at("update_error")));
  return drift;
}

void read_metrics(const Document& metrics, run::CaseResult& result) {
  result.seconds = metrics.value("wall_seconds", 0.0);
  result.state_bytes_per_element = metrics.value("state_bytes_per_param", 0.0);
  result.findings.skipped_steps = metrics.value("skipped_steps", int64_t{0});
  for (const Document& bytes : list_in(metrics, "allocated_bytes"))
    result.allocated_bytes.push_back(bytes);
  if (metrics.contains("update_error")) result.findings.drift = drift_in(metrics);
}

verify::DriftRun drift_run_in(const Document& saved, const verify::Findings& findings) {
  verify::DriftRun run{.grads = saved.at("grads"),
                       .steps = saved.at("steps"),
                       .elements = saved.at("elements"),
                       .resampled_from = saved.value("resampled_from", int64_t{0}),
                       .is_probe = saved.at("probe"),
                       .has_constant_lr = saved.value("constant_lr", false),
                       .decided = saved.at("decided")};
  if (!member(saved, "safe_up_to").is_null()) run.safe_up_to = number_in(saved.at("safe_up_to"));
  run.check.status = status_in(saved);
  run.drift = !run.is_probe && findings.drift ? *findings.drift : drift_in(saved);
  return run;
}

// A report words what was not checked in two places: among its warnings, and under `not_checked`,
// which older reports lack.
void read_unchecked(const Document& entry, verify::Findings& findings) {
  std::vector<verify::Unchecked>& items = findings.unchecked;
  for (const std::string& warning : findings.warnings) {
    if (const auto item = verify::unchecked_in_stored(warning)) items.push_back(*item);
  }
  for (const Document& saved : list_in(entry, "not_checked")) {
    const std::string text = saved;
    const size_t open = text.ends_with(')') ? text.find(" (") : std::string::npos;
    verify::Unchecked item{text.substr(0, open), ""};
    if (open != std::string::npos) item.why = text.substr(open + 2, text.size() - open - 3);
    const auto warned = std::ranges::find_if(items, [&](const verify::Unchecked& other) {
      return !other.warning.empty() && other.why == item.why && other.what.starts_with(item.what);
    });
    if (warned == items.end()) {
      items.push_back(item);
    } else {
      warned->what = item.what;
    }
  }
}

}  // namespace

Status status_in(const Document& object) {
  const std::string word = object.at("status");
  for (const Status status : verify::kStatuses) {
    if (name_of(status) == word) return status;
  }
  throw InputError(fmt::format("{} is no status", quote(word)));
}

run::CaseResult result_in(const Document& entry, const suite::Case& test) {
  run::CaseResult result;
  result.test = &test;
  result.status = status_in(entry);
  result.reason = text_in(entry, "reason");
  result.repro = text_in(entry, "repro");
  result.started = entry.value("finished", true);
  result.has_no_verdict = entry.value("no_verdict", false);
  result.is_saved = true;
  if (!entry.at("config").is_object()) throw InputError("'config' is not an object");
  for (const auto& item : entry.at("config").items())
    result.resolved[item.key()] =
        item.value().is_string() ? item.value().get<std::string>() : to_json_text(item.value());
  if (!member(entry, "digest").is_null()) result.digest = text_in(entry, "digest");
  if (const Document& tested = member(entry, "tested"); !tested.is_null()) {
    result.tested = {tested.at("subject"), tested.at("backend"), tested.at("device"),
                     tested.at("isa"), tested.at("communicator")};
  }
  verify::Findings& findings = result.findings;
  for (const Document& check : list_in(entry, "checks")) findings.checks.push_back(check_in(check));
  for (const auto& [key, texts] : {std::pair{"warnings", &findings.warnings},
                                   {"exceptions", &findings.exceptions},
                                   {"checked", &findings.checked},
                                   {"notes", &findings.notes},
                                   {"allowed", &findings.allowed}}) {
    for (const Document& text : list_in(entry, key)) texts->push_back(text);
  }
  read_unchecked(entry, findings);
  findings.formula = text_in(entry, "formula");
  if (const Document& fault = member(entry, "fault");
      !fault.is_null() && test.config.fault != nullptr)
    result.fault = {fault.at("caught"), status_in({{"status", fault.at("control")}}),
                    fault.at("usual_test_sees")};
  if (result.status == Status::pass &&
      std::ranges::count(findings.checks, Status::fail, &verify::CheckResult::status) > 0)
    throw InputError("it is a pass with a check that failed");
  read_metrics(entry.at("metrics"), result);
  for (const Document& run : list_in(entry, "drift_runs"))
    findings.drift_runs.push_back(drift_run_in(run, findings));
  if (entry.contains("samples")) result.timing = timing_in(entry);
  return result;
}

SavedReport::SavedReport(Document document, std::string origin)
    : document_(std::move(document)), origin_(std::move(origin)) {
  std::string place;
  const auto fail = [&](std::string_view cause) {
    throw InputError(fmt::format("{}: {}{}", printable(origin_), place, cause));
  };
  if (member(document_, "format") != "optbench-report")
    fail("it is not a report of run, check or bench");
  if (member(document_, "version") != kReportVersion)
    fail(fmt::format("its version is {}, and this optbench reads {}",
                     to_json_text(member(document_, "version")).substr(0, 20), kReportVersion));
  if (!member(document_, "cases").is_array()) fail("it has no list of cases");
  std::set<std::string> ids;
  try {
    gap();
    require_comparison(member(document_, "comparison"));
    if (const Document& shard = member(document_, "shard"); !shard.is_null()) {
      shard_ = {shard.at("index"), shard.at("count"), shard.at("sweep"), shard.at("others")};
      if (shard_->index < 1 || shard_->index > shard_->count || shard_->count > suite::kMostShards)
        throw InputError("its shard is not I of N");
    }
    for (const Document& entry : document_.at("cases")) {
      place = fmt::format("case {}: ", cases_.size() + 1);
      suite::Case& test = cases_.emplace_back();
      test.id = entry.at("id");
      test.suite = entry.value("suite", test.id.substr(0, test.id.find('/')));
      test.is_timed = entry.contains("samples");
      if (!ids.insert(test.id).second)
        throw InputError(fmt::format("{} appears twice", quote(test.id)));
      test.values = results_.emplace_back(result_in(entry, test)).resolved;
    }
  } catch (const Document::exception& error) {
    fail(cause_of(error));
  } catch (const InputError& error) {
    fail(error.what());
  }
}

std::string SavedReport::gap() const {
  std::string text = text_in(document_, "incomplete");
  const bool have_all_run = std::ranges::all_of(results_, &run::CaseResult::started);
  return !text.empty() || have_all_run ? text : "a case did not run";
}

Document read_document(const std::filesystem::path& path) {
  const std::string text = read_user_text(path, kMostReportBytes);
  screen_json(text, printable(path.string()));
  Document document = Document::parse(text);
  if (!document.is_object())
    throw InputError(fmt::format("{}: it is not a report", printable(path.string())));
  return document;
}

}  // namespace optbench::report
