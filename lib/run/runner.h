// Runs cases, and tells a sink as it goes.
#pragma once

#include <vector>

#include "lib/run/case_result.h"
#include "lib/run/run_options.h"

namespace optbench::run {

// Hears of the cases in their order, from one thread at a time. Only save_case is different:
// several threads may call it at once, in any order.
class ResultSink {
 public:
  virtual ~ResultSink() = default;

  virtual void start_case(const Case& /*test*/) {}
  // `done` is the share of the whole case, from 0 to 1.
  virtual void progress(int64_t /*step*/, double /*done*/) {}
  // Progress that is not one case's steps, such as a round of timing.
  virtual void note(const std::string& /*text*/) {}
  virtual void finish_case(const CaseResult& /*result*/) {}
  // Called as soon as a result is known, and again if it later gains something, such as a timing.
  virtual void save_case(const CaseResult& /*result*/) {}
};

// Throws InputError for a trace that cannot be recorded, or more ranks than threads can be.
void require_runnable(const std::vector<Case>& cases, const RunOptions& options);

// Calls require_runnable, and then runs every case. An exception within a case becomes that case's
// error; if a rank is lost, the later cases are errors too. The results point into `cases`. Under
// MPI, only rank 0's results are complete.
std::vector<CaseResult> run_cases(const std::vector<Case>& cases, const RunOptions& options,
                                  ResultSink& sink);

// Whether the exception may have left other ranks waiting, so that no further case can run.
bool ends_the_run(const std::exception& error, const RunOptions& options);
// Aborts the MPI job, if there is one, and gives the first cause that any rank reported.
std::string abort_for(const std::exception& error, const RunOptions& options);

// The result of a case that never started.
CaseResult unfinished_result(const Case& test, const std::string& reason);
// The result that --resume found for the case, if it found one.
std::optional<CaseResult> resumed_result(const Case& test, const RunOptions& options);

// Adds an error, with that reason, for each case after the last result.
void add_unfinished(const std::vector<Case>& cases, const std::string& reason,
                    std::vector<CaseResult>& results);

}  // namespace optbench::run
