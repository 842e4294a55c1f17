// A case's subject, set up afresh to take the same step again and again.
#pragma once

#include <memory>

#include "lib/bench/timing.h"
#include "lib/bench/traffic.h"
#include "lib/run/run_options.h"
#include "lib/suite/case.h"
#include "lib/suite/case_plan.h"

namespace optbench::suite {

// They settle its memory, and let a subject compile or tune itself.
inline constexpr int kWarmUpSteps = 2;

struct TimedSetup {
  bench::Timing timing;    // with no samples yet
  bench::Traffic traffic;  // on this process's first device
  std::string backend;
  int threads = 1;  // in this process
};

class TimedCase {
 public:
  virtual ~TimedCase() = default;

  // Puts back what a step uses up. It is not timed.
  virtual void reset() {}
  virtual subject::StepTimes step() = 0;
  // Some of its weights and moments.
  virtual std::vector<float> sample_state() = 0;

  TimedSetup setup;
};

// Every tensor has a gradient, and the learning rate stays at its peak.
CasePlan plan_timed_case(const Case& test);

// The start of each state of one tensor, of which `state` has `length` elements.
std::vector<float> sample_of(const subject::StateReader& state, size_t tensor,
                             const Storage& storage, int64_t length);

// All must outlive it. It throws subject::Unsupported if the subject cannot be timed.
std::unique_ptr<TimedCase> make_timed_case(const Case& test, const RunOptions& options);

}  // namespace optbench::suite
