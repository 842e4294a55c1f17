// Runs cases as the command line would.
#pragma once

#include <string>

#include "lib/run/runner.h"
#include "lib/suite/selection.h"

namespace optbench::test {

// From words such as "quick steps=3 moment_dtype=bf16,fp8".
suite::Request request_of(const std::string& words);

inline suite::Selection select(const std::string& words) {
  return suite::select_cases(request_of(words));
}

class Run {
 public:
  explicit Run(const std::string& words, const run::RunOptions& options = {})
      : Run(words, subject::FaultHooks{}, options) {}
  // Plants the same fault in every case.
  Run(const std::string& words, const subject::FaultHooks& hooks,
      const run::RunOptions& options = {});
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  const std::vector<run::CaseResult>& results() const { return results_; }
  // These three are for a run of one case.
  const run::CaseResult& result() const;
  const verify::CheckResult& check(const std::string& name) const;
  std::string warnings() const;
  // The closing text if any case failed or ended in an error; otherwise empty.
  std::string problems() const;

 private:
  suite::Selection selection_;
  std::vector<run::CaseResult> results_;
};

}  // namespace optbench::test
