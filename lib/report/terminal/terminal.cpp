#include "lib/report/terminal/terminal.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>
#include <utility>

#include "lib/core/text.h"
#include "lib/report/terminal/failure_text.h"
#include "lib/report/terminal/format_ranking.h"
#include "lib/report/terminal/legend.h"
#include "lib/report/terminal/next_text.h"
#include "lib/report/terminal/text_layout.h"
#include "lib/report/terminal/timing_text.h"
#include "lib/run/drift_verdict.h"
#include "lib/run/scope.h"
#include "lib/subject/faults/fault.h"

namespace optbench::report {
namespace {

using run::CaseResult;
using verify::Status;

constexpr std::string_view kClearLine = "\r\x1b[K";

// Texts in the order that they first came, each with its rows.
class RowsByText {
 public:
  void add(const std::string& text, size_t row) {
    const auto [place, is_new] = places_.emplace(text, entries_.size());
    if (is_new) entries_.push_back({text, {}});
    entries_[place->second].second.push_back(row);
  }

  std::string section(std::string_view title) const {
    std::string result = entries_.empty() ? "" : fmt::format("\n{}\n", title);
    for (const auto& [text, rows] : entries_)
      result += paragraph("  ", fmt::format("{}: {}", row_numbers(rows), text));
    return result;
  }

 private:
  std::map<std::string, size_t> places_;
  std::vector<std::pair<std::string, std::vector<size_t>>> entries_;
};

// What the closing text says of the cases, by section.
struct Remarks {
  RowsByText formulas;
  RowsByText drift_runs;
  RowsByText expected;
  RowsByText exceptions;
  RowsByText skips;
  RowsByText unfinished;
  RowsByText notes;
  RowsByText allowed;
  RowsByText warnings;
  RowsByText unanswered;
  std::vector<std::string> next_if_unfinished;
  std::vector<std::string> next_if_unanswered;
  bool has_probe = false;

  void add(const CaseResult& result, size_t row) {
    const verify::Findings& findings = result.findings;
    for (const std::string& warning : findings.warnings) warnings.add(warning, row);
    for (const std::string& note : findings.notes) notes.add(note, row);
    for (const std::string& text : findings.allowed) allowed.add(text, row);
    for (const std::string& exception : findings.exceptions) exceptions.add(exception, row);
    if (result.status == Status::skip) {
      (result.has_no_verdict ? unanswered : skips).add(result.reason, row);
      verify::add_once(next_text(result), next_if_unanswered);
    }
    // An honest kernel need not have the bits of any known one, so only a match is worth a line.
    if (result.status == Status::pass &&
        findings.formula.find(" formula matches ") != std::string::npos)
      formulas.add(findings.formula, row);
    if (const verify::DriftRun* run = run::deciding_drift_run(findings);
        run != nullptr && run->check.status != Status::skip && !result.fault) {
      drift_runs.add(run::describe_drift_run(*run), row);
      has_probe = has_probe || run->is_probe;
    }
    if (result.status == Status::xfail && !result.fault) expected.add(result.reason, row);
    if (result.started) return;
    unfinished.add(result.reason, row);
    verify::add_once(next_text(result), next_if_unfinished);
  }
};

std::string failures_text(const std::vector<CaseResult>& results) {
  std::string text;
  std::map<std::string, size_t> first_rows;  // by the next steps that they printed
  for (size_t row = 1; row <= results.size(); ++row) {
    const CaseResult& result = results[row - 1];
    if (result.status != Status::fail && (result.status != Status::error || !result.started))
      continue;
    const std::string lead =
        fmt::format("{} #{} ", result.status == Status::fail ? "FAIL" : "ERROR", row);
    const auto [first, is_new] = first_rows.emplace(next_text(result), row);
    text += "\n" + paragraph(lead, result.test->id) + failure_details(result) +
            (is_new ? first->first : fmt::format("  next: as for #{}\n", first->second)) +
            repro_text(result);
  }
  return text;
}

// For each planted fault, whether its check and the usual test saw it. Empty if there are none.
std::string fault_table(const std::vector<CaseResult>& results) {
  std::multiset<std::string> rows;
  int caught = 0;
  int seen = 0;
  for (const CaseResult& result : results) {
    if (!result.fault) continue;
    const subject::Fault& fault = *result.test->config.fault;
    caught += result.status == Status::xfail ? 1 : 0;
    seen += result.fault->usual_test_sees ? 1 : 0;
    rows.insert(paragraph(fmt::format("  {} {:<9} {:<6} ", fault.name.substr(0, 3),
                                      result.fault->is_caught ? fault.check : "MISSED",
                                      result.fault->usual_test_sees ? "sees" : "misses"),
                          fault.mechanism));
  }
  if (rows.empty()) return "";
  return fmt::format(
      "\nRe-created faults: {} of {} caught, with their controls passing; the usual test sees {}\n"
      "  id  caught by usual  mechanism\n{}"
      "  A control is the same case with no fault. The usual test compares the first loss and "
      "norm.\n",
      caught, rows.size(), seen, fmt::join(rows, ""));
}

std::string scope_text(const std::vector<CaseResult>& results) {
  const run::Scope scope = run::scope_of(results);
  const auto line = [](std::string_view lead, const std::vector<std::string>& items) {
    return items.empty() ? "" : paragraph(lead, fmt::format("{}.", fmt::join(items, ", ")));
  };
  return line("Checked: ", scope.checked) + line("Not checked: ", scope.unchecked);
}

std::string verdict_text(const std::vector<CaseResult>& results, run::ExitStatus exit_status) {
  const run::Summary summary(results);
  std::vector<std::string> counts;
  for (const Status status :
       {Status::pass, Status::xfail, Status::fail, Status::skip, Status::error}) {
    if (summary.count(status) > 0)
      counts.push_back(fmt::format("{} {}", summary.count(status), name_of(status)));
  }
  if (results.empty()) counts.emplace_back("no case ran");
  if (summary.warned > 0) counts.push_back(fmt::format("{} with warnings", summary.warned));
  std::vector<std::string> subjects;
  std::set<std::string> communicators;
  for (const CaseResult& result : results) {
    if (!result.tested) continue;
    if (result.tested->communicator != "none" && !is_of_files(result))
      communicators.insert(result.tested->communicator);
    verify::add_once(tested_text(result), subjects);
  }
  std::string_view word = exit_status == run::ExitStatus::passed ? "PASS" : "NO VERDICT";
  if (exit_status == run::ExitStatus::failed) word = "FAIL";
  std::string text = fmt::format("\n{}: {}\n", word, fmt::join(counts, ", "));
  const std::string ranks = communicators.empty()
                                ? "one rank, no communicator"
                                : fmt::format("ranks over {}", fmt::join(communicators, " and "));
  if (!subjects.empty())
    text += paragraph("Tested: ", fmt::format("{}{}", fmt::join(subjects, "; "),
                                              is_of_files(results.front()) ? "" : "; " + ranks));
  return exit_status == run::ExitStatus::passed ? text + scope_text(results) : text;
}

// What to do about a lack of a verdict that no one case explains. Empty if one does.
std::string_view remedy_for_run(const std::vector<CaseResult>& results) {
  const run::Summary summary(results);
  if (results.empty())
    return "--filter or --shard left no case. optbench list, without them, shows the cases' ids.";
  if (summary.count(Status::error) + summary.without_verdict > 0) return "";
  if (summary.count(Status::skip) == std::ssize(results))
    return "every case was skipped. Change the settings that the reasons above name.";
  return "--strict gives no verdict on a warning or a skip. Mend those above, or leave it out.";
}

}  // namespace

void Terminal::start_case(const suite::Case& test) {
  const std::vector<suite::Case>& cases = selection_.cases;
  index_ = static_cast<size_t>(&test - cases.data());
  started_ = shown_ = Clock::now();
  clear_progress();
  if (index_ > 0 && cases[index_ - 1].suite == test.suite) return;
  out_ << (index_ > 0 ? "\n" : "") << table_.emplace(std::span(cases).subspan(index_)).heading()
       << std::flush;
}

bool Terminal::is_time_to_show() {
  if (Clock::now() - shown_ < std::chrono::milliseconds(style_.interactive ? 250 : 15'000))
    return false;
  shown_ = Clock::now();
  return true;
}

void Terminal::show(const std::string& text) {
  clear_progress();
  progress_ << "     " << text << (style_.interactive ? "" : "\n") << std::flush;
  has_open_line_ = style_.interactive;
}

void Terminal::clear_progress() {
  if (std::exchange(has_open_line_, false)) progress_ << kClearLine << std::flush;
}

void Terminal::note(const std::string& text) {
  if (style_.interactive || is_time_to_show()) show(printable(text));
}

void Terminal::progress(int64_t step, double done) {
  if (!is_time_to_show()) return;
  // Early on, setting up is most of the time so far, and would predict nonsense.
  const double elapsed = std::chrono::duration<double>(shown_ - started_).count();
  const std::string left =
      done < 0.05 ? "" : fmt::format(", about {:.0f} s left", elapsed * (1 - done) / done);
  show(fmt::format("case {} of {}: step {} of {}, {:.0f}%{}", index_ + 1, selection_.cases.size(),
                   step, selection_.cases[index_].steps, 100 * done, left));
}

void Terminal::finish_case(const CaseResult& result) {
  clear_progress();
  out_ << table_.value().row(index_ + 1, result, style_.colour) << std::flush;
}

std::string saved_cases_text(const std::vector<CaseResult>& results, bool colour) {
  std::string text;
  for (size_t row = 1; row <= results.size(); ++row) {
    const CaseResult& result = results[row - 1];
    const std::string number = fmt::format("{:>4} ", row);
    const std::string plain = number + status_text(result.status, false);
    const std::string time =
        result.timing ? ": " + duration_text(result.timing->seconds().median) : "";
    text += number + status_text(result.status, colour) +
            paragraph(plain, result.test->id + time).substr(plain.size());
  }
  return text;
}

std::string dropped_text(const suite::Selection& selection) {
  std::string text;
  for (const auto& [reason, count] : selection.dropped) {
    text += paragraph(
        "", fmt::format("Dropped {}: {}", counted(count, "impossible combination"), reason));
  }
  return text;
}

std::string closing_text(const suite::Selection& selection, const std::vector<CaseResult>& results,
                         run::ExitStatus exit_status, const Incomplete& incomplete) {
  Remarks remarks;
  for (size_t row = 1; row <= results.size(); ++row) remarks.add(results[row - 1], row);
  std::string rankings;
  for (const FormatRanking& ranking : format_rankings(results)) rankings += ranking_text(ranking);
  const auto joined = [](const std::vector<std::string>& texts) {
    return fmt::format("{}", fmt::join(texts, ""));
  };
  std::string text =
      legend_text(selection.cases, results) + timing_details(results) + dropped_text(selection) +
      remarks.formulas.section(
          "Formula (for information only: honest kernels differ in last bits)") +
      remarks.drift_runs.section(
          remarks.has_probe
              ? "Drift was decided by (a probe is a small model with the case's settings)"
              : "Drift was decided by") +
      remarks.expected.section("Expected failures") +
      remarks.exceptions.section("Declared exceptions to equal bits") +
      remarks.skips.section("Skipped") + remarks.unfinished.section("Not run") +
      joined(remarks.next_if_unfinished) + fault_table(results) + rankings +
      remarks.notes.section("Notes") + remarks.allowed.section("Allowed") +
      remarks.warnings.section("Warnings") + remarks.unanswered.section("No verdict") +
      joined(remarks.next_if_unanswered) + failures_text(results) +
      verdict_text(results, exit_status);
  const bool is_complete = incomplete.reason.empty();
  if (!is_complete) text += paragraph("Incomplete: ", incomplete.reason);
  const std::string_view remedy = is_complete ? remedy_for_run(results) : incomplete.remedy;
  if (exit_status != run::ExitStatus::no_verdict || remedy.empty()) return text;
  return text + paragraph("Next: ", remedy);
}

}  // namespace optbench::report
