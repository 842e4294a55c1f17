// What run and bench share: their options, a launcher's job, and the report.
#pragma once

#include <functional>

#include "lib/run/runner.h"
#include "tools/optbench/output.h"

namespace optbench::cli {

// What differs between run and bench.
struct Session {
  std::function<std::vector<run::CaseResult>(const std::vector<suite::Case>&,
                                             const run::RunOptions&, run::ResultSink&)>
      run_cases;
  std::string options;  // the command's own options that change a result; part of the run key
  std::function<void(Outputs&)> add_outputs = nullptr;
};

// Selects the cases, runs them and writes the outputs, alone or as one rank of an MPI job.
run::ExitStatus hold_session(const RunArguments& arguments, const Session& session);

}  // namespace optbench::cli
