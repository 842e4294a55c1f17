#include "lib/report/merge.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <set>

#include "lib/core/errors.h"
#include "lib/core/io/json.h"
#include "lib/core/text.h"
#include "lib/report/json_report.h"

namespace optbench::report {
namespace {

struct Sweep {
  size_t count = 0;
  size_t order = 0;  // of its first report
  std::map<size_t, const SavedReport*> shards;
};

// A sweep is its list of ids and its number of shards.
using Sweeps = std::map<std::pair<std::string, size_t>, Sweep>;

// Gives where its cases go: their sweep's place, the first position in that, and the stride.
std::array<size_t, 3> enrol(const SavedReport& report, size_t order, Sweeps& sweeps) {
  const std::optional<SavedShard>& shard = report.shard();
  if (!shard) return {order, 0, 1};
  Sweep& sweep = sweeps.try_emplace({shard->sweep, shard->count}, Sweep{shard->count, order, {}})
                     .first->second;
  const auto [earlier, is_new] = sweep.shards.emplace(shard->index, &report);
  if (!is_new)
    throw InputError(fmt::format("shard {}/{} comes twice: in {} and in {}", shard->index,
                                 shard->count, quote(earlier->second->origin()),
                                 quote(report.origin())));
  return {sweep.order, shard->index - 1, shard->count};
}

void add_gaps(const Sweeps& sweeps, std::vector<std::string>& gaps) {
  for (const auto& [key, sweep] : sweeps) {
    std::vector<size_t> missing;
    for (size_t index = 1; index <= sweep.count; ++index) {
      if (!sweep.shards.contains(index)) missing.push_back(index);
    }
    if (!missing.empty())
      gaps.push_back(
          fmt::format("of {}, {} {} missing{}", counted(static_cast<int64_t>(sweep.count), "shard"),
                      fmt::join(missing, ", "), missing.size() == 1 ? "is" : "are",
                      sweeps.size() > 1 ? " (the reports are of different sweeps)" : ""));
    std::set<std::string> builds;
    for (const auto& shard : sweep.shards)
      builds.insert(to_json_text(member(member(shard.second->document(), "environment"), "build")));
    if (builds.size() > 1)
      gaps.emplace_back(
          "the shards come from different builds of optbench, so one may be left from an older "
          "run");
  }
}

}  // namespace

Document merge_reports(const std::deque<SavedReport>& reports, bool strict) {
  Document merged = reports.front().document();
  for (const char* key : {"shard", "incomplete", "comparison"}) merged.erase(key);
  if (reports.size() > 1) {
    merged.erase("run_key");
    merged.erase("rankings");
  }
  Sweeps sweeps;
  std::vector<std::string> gaps;
  std::map<std::string, const SavedReport*> owners;
  std::map<std::pair<size_t, size_t>, const Document*> entries;
  for (size_t order = 0; order < reports.size(); ++order) {
    const SavedReport& report = reports[order];
    const auto [place, first, stride] = enrol(report, order, sweeps);
    strict = strict || member(report.document(), "strict") == true;
    if (!report.gap().empty()) gaps.push_back(fmt::format("{}: {}", report.origin(), report.gap()));
    for (size_t index = 0; index < report.results().size(); ++index) {
      const std::string& id = report.results()[index].test->id;
      if (const auto [earlier, is_new] = owners.emplace(id, &report); !is_new)
        throw InputError(fmt::format("{} comes twice: in {} and in {}", quote(id),
                                     quote(earlier->second->origin()), quote(report.origin())));
      entries[{place, first + index * stride}] = &report.entry(index);
    }
  }
  add_gaps(sweeps, gaps);
  merged["cases"] = Document::array();
  for (const auto& entry : entries) merged["cases"].push_back(*entry.second);
  if (!gaps.empty()) merged["incomplete"] = fmt::format("{}", fmt::join(gaps, "; "));
  sum_up(merged, strict);
  return merged;
}

void keep_comparisons(const std::deque<SavedReport>& reports, Document& merged) {
  const auto raise = [](Document& status, const Document& other) {
    status = static_cast<int>(graver(static_cast<run::ExitStatus>(status.get<int>()),
                                     static_cast<run::ExitStatus>(other.get<int>())));
  };
  for (const SavedReport& report : reports) {
    const Document& own = member(report.document(), "comparison");
    if (own.is_null() || report.results().empty()) continue;
    raise(merged["exit_status"], own.at("exit_status"));
    Document& all = merged["comparison"];
    if (all.is_null()) {
      all = own;
      continue;
    }
    raise(all["exit_status"], own.at("exit_status"));
    for (const Document& found : member(own, "differences")) all["differences"].push_back(found);
    for (const char* key : {"cases", "digests", "timings"})
      all["compared"][key] =
          all["compared"][key].get<int64_t>() + own.at("compared").at(key).get<int64_t>();
  }
}

std::string brief_text(const Document& report) {
  const auto only = [](const Document& object, std::initializer_list<const char*> keys) {
    Document kept = Document::object();
    for (const char* key : keys) {
      if (object.contains(key)) kept[key] = object.at(key);
    }
    return kept;
  };
  Document head =
      only(report, {"format", "version", "environment", "summary", "exit_status", "incomplete"});
  head["environment"] = only(head["environment"], {"optbench", "processor"});
  std::vector<std::string> lines;
  for (const Document& entry : report.at("cases")) {
    Document kept = only(
        entry, {"id", "status", "reason", "finished", "no_verdict", "digest", "tested", "samples"});
    // The gate reads in a trace's warnings which parts of its checks were not checked.
    if (member(entry, "suite") == "check")
      kept.update(only(entry, {"warnings", "checked", "not_checked"}));
    kept["config"] = only(entry.at("config"), {"steps"});
    if (entry.contains("samples")) kept["config"] = only(entry.at("config"), {"steps", "threads"});
    kept["checks"] = Document::array();
    for (const Document& check : member(entry, "checks"))
      kept["checks"].push_back(only(check, {"name", "kind", "status", "value", "limit"}));
    kept["metrics"] =
        only(entry.at("metrics"),
             {"update_error", "state_bytes_per_param", "allocated_bytes", "seconds_per_step",
              "params_per_second", "bytes_moved", "resting_bytes", "peak_bytes"});
    lines.push_back(to_json_text(kept));
  }
  std::string text = to_json_text(head);
  text.pop_back();
  return fmt::format("{},\"cases\":[\n{}\n]}}\n", text, fmt::join(lines, ",\n"));
}

}  // namespace optbench::report
