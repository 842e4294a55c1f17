// Rounds of timing, and their samples in Google Benchmark's JSON.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lib/bench/timing.h"

namespace optbench::bench {

// Does its work once, and gives the time that it took.
using Contender = std::function<subject::StepTimes()>;

// Gives each contender a turn. Odd rounds go backwards, so that none always follows the same one.
std::vector<subject::StepTimes> run_round(const std::vector<Contender>& contenders, int64_t round);

struct NamedTiming {
  std::string name;
  const Timing* timing;
};

// Each round is a repetition; or, with `medians`, each case has one row.
std::string google_benchmark_json(const std::vector<NamedTiming>& cases, bool medians);

}  // namespace optbench::bench
