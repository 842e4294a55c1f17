// What run and bench share: their options, a launcher's job, and the report.
#pragma once

#include <functional>

#include "lib/suite/runner.h"
#include "tools/optbench/commands.h"

namespace optbench::cli {

struct Session {
  std::function<std::vector<suite::CaseResult>(const std::vector<suite::Case>&,
                                               const suite::RunOptions&, suite::ResultSink&)>
      run_cases;
  // A second file, if there is a function to make it.
  std::string export_name = {};
  std::function<std::string(const std::vector<suite::CaseResult>&)> export_text = nullptr;
};

suite::ExitStatus hold_session(const RunArguments& arguments, const Session& session);

}  // namespace optbench::cli
