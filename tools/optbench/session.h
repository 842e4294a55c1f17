// What run and bench share: their options, a launcher's job, and the report.
#pragma once

#include <functional>

#include "lib/run/runner.h"
#include "tools/optbench/output.h"

namespace optbench::cli {

struct Session {
  std::function<std::vector<suite::CaseResult>(const std::vector<suite::Case>&,
                                               const suite::RunOptions&, suite::ResultSink&)>
      run_cases;
  std::string options;  // in words, those of its own that change a result
  std::function<void(Outputs&)> add_outputs = nullptr;
};

suite::ExitStatus hold_session(const RunArguments& arguments, const Session& session);

}  // namespace optbench::cli
