// A case's rig, set up afresh to take the same step again and again.
#pragma once

#include <memory>

#include "lib/bench/timing.h"
#include "lib/bench/traffic.h"
#include "lib/run/run_options.h"
#include "lib/suite/case.h"

namespace optbench::run {

struct TimedSetup {
  bench::Timing timing;    // with no samples yet
  bench::Traffic traffic;  // of the ranks on this process's first device
  std::string backend;
  int threads = 1;  // of all the ranks in this process
};

class TimedCase {
 public:
  virtual ~TimedCase() = default;

  // Puts back the gradients that a step uses up. This is not timed.
  virtual void reset() = 0;
  // With ranks, a step lasts as long as the slowest rank's.
  virtual subject::StepTimes step() = 0;
  // Some of the weights and moments, by which a step that did nothing is found out.
  virtual std::vector<float> sample_state() = 0;

  TimedSetup setup;
};

// Times this process's rank of `world`, or with a null world a case that has no ranks. The case and
// the options must outlive the result. Throws subject::Unsupported if the subject cannot be timed.
std::unique_ptr<TimedCase> make_timed_case(const Case& test, const RunOptions& options,
                                           const comm::Group& world);

// Times all the ranks of a case, as threads that sleep between calls.
std::unique_ptr<TimedCase> make_timed_threads(const Case& test, const RunOptions& options);

}  // namespace optbench::run
