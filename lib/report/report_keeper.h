// A run's report as it grows, so that no finished case is lost however the run ends.
#pragma once

#include <map>
#include <mutex>
#include <ostream>

#include "lib/report/destination.h"
#include "lib/report/journal.h"
#include "lib/run/runner.h"
#include "lib/suite/selection.h"

namespace optbench::report {

// The entries of cases that need not run again, by id.
using SavedEntries = std::map<std::string, Document>;

// Those of the journal, or else of the report, if its `run_key` is the head's. Errors are left out,
// and so are the cases of a Python subject whose code has changed. `note` says what was found.
SavedEntries entries_to_resume(const Destination& destination, const Document& head,
                               std::string& note);

// It passes all but save_case on to the next sink. That and `report` may come from any thread.
class ReportKeeper final : public suite::ResultSink {
 public:
  // With `rewrites` it also replaces the report as it goes, and keeps an older one as
  // FILE.before-job: a launcher kills all ranks when one dies, and may give none the time to write.
  ReportKeeper(Document head, const suite::Selection& selection, const Destination& destination,
               SavedEntries resumed, bool rewrites, suite::ResultSink& next, std::ostream& notes);

  void start_case(const suite::Case& test) override { next_.start_case(test); }
  void progress(int64_t step, double done) override { next_.progress(step, done); }
  void note(const std::string& text) override { next_.note(text); }
  void finish_case(const suite::CaseResult& result) override { next_.finish_case(result); }
  void save_case(const suite::CaseResult& result) override;

  // With the cases that were not saved as errors, for that reason.
  Document report(const std::string& reason, bool strict);
  // Once the report is written.
  void discard_journal();

 private:
  Document report_while_locked(const std::string& reason, bool strict) const;
  void rewrite();

  Document head_;
  const suite::Selection& selection_;
  const Destination& destination_;
  bool rewrites_;
  suite::ResultSink& next_;
  std::ostream& notes_;
  std::mutex mutex_;
  SavedEntries entries_;
  std::optional<Journal> journal_;
  bool has_complained_ = false;
  std::chrono::steady_clock::time_point next_rewrite_;
};

}  // namespace optbench::report
