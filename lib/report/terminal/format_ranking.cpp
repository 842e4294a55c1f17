#include "lib/report/terminal/format_ranking.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "lib/core/text.h"
#include "lib/report/terminal/text_layout.h"
#include "lib/run/drift_verdict.h"

namespace optbench::report {
namespace {

constexpr size_t kTensorsNamed = 4;

std::string label_among(const run::CaseResult& result,
                        const std::vector<const run::CaseResult*>& all) {
  std::vector<std::string> words;
  for (const suite::Axis& axis : suite::axes()) {
    if (!axis.sets.empty()) continue;
    const std::string& value = result.test->values.at(axis.name);
    const auto differs = [&](const run::CaseResult* other) {
      return other->test->values.at(axis.name) != value;
    };
    if (value != axis.fallback && std::ranges::any_of(all, differs))
      words.push_back(fmt::format("{}={}", axis.label, value));
  }
  return words.empty() ? "the defaults" : fmt::format("{}", fmt::join(words, " "));
}

// After every entry that is cheaper, or as cheap and no less accurate.
void insert_ranked(FormatRanking::Entry entry, FormatRanking::Entries& entries) {
  const auto key = [](const FormatRanking::Entry& of) {
    return std::pair(of.result->state_bytes_per_element, of.update_error);
  };
  const auto place =
      std::ranges::find_if(entries, [&](const auto& other) { return key(entry) < key(other); });
  entries.insert(place, std::move(entry));
}

// Whether the case shows that an error of this size is safe. A wrong implementation says nothing
// about its format, and nor does a run that could not settle it.
bool shows_safe(const run::CaseResult& result, double update_error) {
  const std::vector<verify::CheckResult>& checks = result.findings.checks;
  const verify::DriftRun* run = run::deciding_drift_run(result.findings);
  const bool is_within = run == nullptr ? result.findings.drift_runs.empty() &&
                                              update_error <= result.test->config.checks.max_drift
                                        : run->safe_up_to && update_error <= *run->safe_up_to;
  return is_within && std::ranges::all_of(checks, [](const verify::CheckResult& check) {
           return check.name == "drift" ? check.compared > 0 : check.status != verify::Status::fail;
         });
}

verify::Status drift_status(const run::CaseResult& result) {
  const verify::CheckResult* drift = result.findings.find("drift");
  return drift == nullptr ? verify::Status::skip : drift->status;
}

std::string error_text(const FormatRanking::Entry& entry) {
  const char* unsafe = drift_status(*entry.result) == verify::Status::skip ? "?" : "!";
  return fmt::format("{:.1e}{}", entry.update_error, entry.is_safe ? "" : unsafe);
}

}  // namespace

std::vector<FormatRanking> format_rankings(const std::vector<run::CaseResult>& results) {
  std::map<std::string, std::vector<const run::CaseResult*>> by_trace;
  for (const run::CaseResult& result : results) {
    if (result.test->config.replay && result.findings.drift)
      by_trace[result.test->config.trace].push_back(&result);
  }
  std::vector<FormatRanking> rankings;
  for (const auto& [trace, all] : by_trace) {
    if (all.size() < 2) continue;
    FormatRanking& ranking = rankings.emplace_back();
    ranking.trace = trace;
    std::map<std::string, size_t> places;
    for (const run::CaseResult* result : all) {
      const std::string label = label_among(*result, all);
      const verify::Drift& drift = *run::telling_drift(result->findings);
      const double error = drift.overall.update_error;
      insert_ranked({result, label, error,
                     drift_status(*result) == verify::Status::pass && shows_safe(*result, error)},
                    ranking.overall);
      for (const auto& [name, metrics] : drift.tensors) {
        const auto [place, is_new] = places.emplace(name, ranking.tensors.size());
        if (is_new) ranking.tensors.push_back({name, {}});
        insert_ranked(
            {result, label, metrics.update_error, shows_safe(*result, metrics.update_error)},
            ranking.tensors[place->second].second);
      }
    }
  }
  return rankings;
}

std::string ranking_text(const FormatRanking& ranking) {
  std::string text =
      "\n" +
      paragraph(
          "",
          fmt::format(
              "Formats on {}, cheapest first, by the bytes of master and moments for each weight",
              ranking.trace));
  text += fmt::format("  {:>5} {:<8} {:<45} {}\n", "bytes", "error", "format",
                      "tensors over the limit: the worst");
  for (const FormatRanking::Entry& entry : ranking.overall) {
    const auto& tensors = run::telling_drift(entry.result->findings)->tensors;
    const auto error_of = [](const auto& tensor) { return tensor.second.update_error; };
    const auto over = std::ranges::count_if(tensors, [&](const auto& tensor) {
      return error_of(tensor) > entry.result->test->config.checks.max_drift;
    });
    const auto worst = std::ranges::max_element(tensors, {}, error_of);
    text += fmt::format(
        "  {:5.2f} {:<8} {} {}\n", entry.result->state_bytes_per_element, error_text(entry),
        cell(entry.label, 45),
        over == 0 ? "0"
                  : fmt::format("{}: {}", over,
                                cell(worst->first, std::min<size_t>(worst->first.size(), 32))));
  }
  std::map<std::string, std::vector<std::string>> by_choice;
  for (const auto& [name, entries] : ranking.tensors) {
    const auto best = std::ranges::find_if(entries, &FormatRanking::Entry::is_safe);
    by_choice[best == entries.end() ? "none" : best->label].push_back(name);
  }
  text += "The cheapest within the limit, for each tensor\n";
  for (auto& [label, names] : by_choice) {
    const int64_t count = std::ssize(names);
    if (names.size() > kTensorsNamed) {
      names.resize(kTensorsNamed);
      names.back() = "...";
    }
    text += paragraph(
        "  ", fmt::format("{}: {} ({})", label, counted(count, "tensor"), fmt::join(names, ", ")));
  }
  return text +
         paragraph("", fmt::format("For one recommendation, with a margin: optbench advise {}",
                                   suite::shell_word(ranking.trace)));
}

}  // namespace optbench::report
