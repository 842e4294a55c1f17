// Runs cases, and tells a sink as it goes.
#pragma once

#include <vector>

#include "lib/run/case_result.h"
#include "lib/run/run_options.h"

namespace optbench::suite {

// But for save_case, only the thread that runs the cases calls it, in their order.
class ResultSink {
 public:
  virtual ~ResultSink() = default;

  virtual void start_case(const Case& /*test*/) {}
  // `done` is the share of the whole case, from 0 to 1.
  virtual void progress(int64_t /*step*/, double /*done*/) {}
  // What is going on, where that is not one case's steps.
  virtual void note(const std::string& /*text*/) {}
  virtual void finish_case(const CaseResult& /*result*/) {}
  // As soon as a result is known, before finish_case; and again if it gains something.
  virtual void save_case(const CaseResult& /*result*/) {}
};

// Throws InputError for a trace that cannot be recorded, or more ranks than threads can be.
void require_runnable(const std::vector<Case>& cases, const RunOptions& options);

// It calls that first. An exception within a case becomes that case's error; if a rank is lost, the
// later cases are errors too. The results point into `cases`. In a job, only rank 0's are whole.
std::vector<CaseResult> run_cases(const std::vector<Case>& cases, const RunOptions& options,
                                  ResultSink& sink);

// These two are for an exception that may have left other ranks waiting. The second aborts the job,
// if there is one, and gives the first known cause.
bool ends_the_run(const std::exception& error, const RunOptions& options);
std::string abort_for(const std::exception& error, const RunOptions& options);

CaseResult unfinished_result(const Case& test, const std::string& reason);
// Empty unless the options hold one for it.
std::optional<CaseResult> resumed_result(const Case& test, const RunOptions& options);

// Adds an error, with that reason, for each case after the last result.
void add_unfinished(const std::vector<Case>& cases, const std::string& reason,
                    std::vector<CaseResult>& results);

}  // namespace optbench::suite
