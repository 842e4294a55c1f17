// A run as a person watches it: a table that grows, progress on long cases, then the verdict.
#pragma once

#include <chrono>
#include <optional>
#include <ostream>

#include "lib/report/terminal/case_table.h"
#include "lib/run/runner.h"
#include "lib/suite/selection.h"

namespace optbench::report {

struct TerminalStyle {
  bool colour = false;
  // Progress rewrites one line; otherwise it adds a line now and then, as a log wants.
  bool interactive = false;
};

class Terminal final : public run::ResultSink {
 public:
  Terminal(const suite::Selection& selection, std::ostream& out, std::ostream& progress,
           TerminalStyle style)
      : selection_(selection), out_(out), progress_(progress), style_(style) {}

  void start_case(const suite::Case& test) override;
  void progress(int64_t step, double done) override;
  void note(const std::string& text) override;
  void finish_case(const run::CaseResult& result) override;

 private:
  using Clock = std::chrono::steady_clock;

  bool is_time_to_show();
  void show(const std::string& text);
  void clear_progress();

  const suite::Selection& selection_;
  std::ostream& out_;
  std::ostream& progress_;
  TerminalStyle style_;
  std::optional<CaseTable> table_;
  size_t index_ = 0;
  Clock::time_point started_;
  Clock::time_point shown_ = Clock::now();
  bool has_open_line_ = false;
};

// Why a set of results does not tell the whole story, and what to do about that.
struct Incomplete {
  std::string reason = {};  // empty if it does
  std::string remedy = {};  // may be empty
};

// The legend, what was dropped, warnings, expected failures, failures with their causes and next
// steps, and the verdict. `selection` has the cases that a Terminal printed, if one did.
std::string closing_text(const suite::Selection& selection,
                         const std::vector<run::CaseResult>& results, run::ExitStatus exit_status,
                         const Incomplete& incomplete = {});

// One row for each result of a stored report, named by its id.
std::string saved_cases_text(const std::vector<run::CaseResult>& results, bool colour);

std::string dropped_text(const suite::Selection& selection);

}  // namespace optbench::report
