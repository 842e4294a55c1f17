#pragma once

#include "lib/report/destination.h"
#include "lib/report/environment.h"
#include "lib/suite/runner.h"
#include "lib/suite/selection.h"

namespace optbench::report {

// Rewrites the report after every case, with the rest as errors: a launcher kills all ranks when
// one dies, and gives none the time to write.
class RunningReport final : public suite::ResultSink {
 public:
  RunningReport(const Environment& environment, const suite::Selection& selection,
                const Destination& destination, suite::ResultSink& next);

  void start_case(const suite::Case& test) override { next_.start_case(test); }
  void progress(int64_t step, double done) override { next_.progress(step, done); }
  void note(const std::string& text) override { next_.note(text); }
  void finish_case(const suite::CaseResult& result) override;

 private:
  void write() const;

  const Environment& environment_;
  const suite::Selection& selection_;
  const Destination& destination_;
  suite::ResultSink& next_;
  std::vector<suite::CaseResult> finished_;
};

}  // namespace optbench::report
