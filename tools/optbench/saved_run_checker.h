// Checks what a run saved, its traces and checkpoints, and gives the text, the report and the exit
// status. The commands check and watch share it.
#pragma once

#include "lib/report/document.h"
#include "lib/report/terminal/terminal.h"
#include "lib/step/trace/trace.h"
#include "lib/verify/recorded_job.h"
#include "tools/optbench/commands.h"

namespace optbench::cli {

class SavedRunChecker {
 public:
  struct Verdict {
    run::ExitStatus status;
    report::Document report;
  };

  // Throws InputError for a bad --variant or --allow.
  explicit SavedRunChecker(const CheckArguments& arguments);

  const subject::Variants& variants() const { return variants_; }
  // The case and the trace must outlive the result.
  run::CaseResult result_of(const suite::Case& test, const subject::Trace& trace,
                            ThreadPool& pool) const;
  // Judges each trace as a case, prints the outcome and writes the report's files. A reason in
  // `incomplete` turns a pass into no verdict.
  // The checkpoints follow the traces. Throws InputError for one that cannot be read.
  Verdict deliver(const std::vector<subject::Trace>& traces,
                  const report::Incomplete& incomplete = {},
                  const std::vector<std::string>& checkpoints = {}) const;

 private:
  OutputArguments output_;
  subject::Variants variants_;
  verify::TraceOptions options_;
  std::string python_;
  std::string flags_;  // for the command that reproduces a case
};

}  // namespace optbench::cli
