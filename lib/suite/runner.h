// Runs cases one after another, and tells a sink as it goes.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <vector>

#include "lib/subject/trace_writer.h"
#include "lib/suite/backend_choice.h"
#include "lib/suite/case_result.h"

namespace optbench::suite {

// Only the thread that runs the cases calls it.
class ResultSink {
 public:
  virtual ~ResultSink() = default;

  virtual void start_case(const Case& /*test*/) {}
  // `done` is the share of the whole case, from 0 to 1.
  virtual void progress(int64_t /*step*/, double /*done*/) {}
  virtual void finish_case(const CaseResult& /*result*/) {}
};

struct RunOptions {
  // One case records into it; several each get a numbered folder in it.
  std::filesystem::path trace;
  subject::IterationSet trace_steps;
  std::function<std::shared_ptr<backend::Backend>(const CaseConfig&)> make_backend =
      &suite::make_backend;
  // Puts another subject in front of the library's.
  std::function<std::unique_ptr<subject::Subject>(std::unique_ptr<subject::Subject>)> wrap_subject;
};

// Throws InputError, before any case runs, for a trace that cannot be recorded. An exception within
// a case becomes that case's error. The results point into `cases`.
std::vector<CaseResult> run_cases(const std::vector<Case>& cases, const RunOptions& options,
                                  ResultSink& sink);

}  // namespace optbench::suite
