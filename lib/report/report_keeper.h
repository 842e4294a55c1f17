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

// The finished cases in the destination's journal, or else in its report, if that run had the same
// `run_key` as `head`. Errors are left out, and so are the cases of a Python subject whose code has
// changed. `note` is set to a sentence for the user.
SavedEntries entries_to_resume(const Destination& destination, const Document& head,
                               std::string& note);

// Keeps each saved case, in memory and in the journal, and passes every other event on to `next`.
// save_case() and report() may be called from any thread.
class ReportKeeper final : public run::ResultSink {
 public:
  // `head` is the report without its cases. A problem with the journal is told to `notes`.
  ReportKeeper(Document head, const suite::Selection& selection, const Destination& destination,
               SavedEntries resumed, run::ResultSink& next, std::ostream& notes);

  void start_case(const suite::Case& test) override { next_.start_case(test); }
  void progress(int64_t step, double done) override { next_.progress(step, done); }
  void note(const std::string& text) override { next_.note(text); }
  void finish_case(const run::CaseResult& result) override { next_.finish_case(result); }
  void save_case(const run::CaseResult& result) override;

  // The report so far. Each case that has not been saved is an error, with `reason` as its reason.
  Document report(const std::string& reason, bool strict);
  // Call this only once the report has been written.
  void discard_journal();

 private:
  Document head_;
  const suite::Selection& selection_;
  run::ResultSink& next_;
  std::ostream& notes_;
  std::mutex mutex_;
  SavedEntries entries_;
  std::optional<Journal> journal_;
  bool has_complained_ = false;
};

}  // namespace optbench::report
