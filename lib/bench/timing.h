// What is known of a case once it is timed.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include "lib/subject/step_times.h"

namespace optbench::bench {

struct Spread {
  double median = 0;
  double lower = 0;  // the quartiles
  double upper = 0;

  // Half the distance between the quartiles, as a share of the median.
  double relative() const { return median > 0 ? (upper - lower) / (2 * median) : 0; }
};

// Quantiles are interpolated between samples. There must be at least one.
Spread spread_of(std::vector<double> samples);

// One timed step, and the calibrations that were taken beside it.
struct Sample {
  subject::StepTimes step;
  double roofline_seconds = 0;  // 0: there is no roofline
  bool throttled = false;
  double arithmetic_seconds = 0;  // of the calibration loop; 0 on a GPU
};

struct RelativeSpeed {
  size_t position;  // of the other case, in the run
  std::string id;
  Spread ratio;  // of elements a second; above 1, this case is faster
};

struct Timing {
  // Rounds are numbered through the run, and cases that share one took turns in it.
  int64_t first_round = 0;
  std::vector<Sample> samples;  // one for each round from then on
  int threads = 1;              // of this process
  std::string processor;
  int calibration = 0;  // the kCalibrationVersion that it was timed under
  bool flushes_caches = false;
  int64_t elements = 0;       // how many of the model's elements a step updates
  double bytes_moved = 0;     // in one step, summed over the ranks
  subject::MemoryUse memory;  // summed over the ranks
  std::array<double, subject::kPhases.size()> sent_bytes{};  // by the first rank, in each phase
  std::vector<RelativeSpeed> relative;

  // The system counts pages in batches, so a small case's peak may be measured below its resting
  // size.
  uint64_t peak_bytes() const { return std::max(memory.peak, memory.resting); }
  Spread seconds() const;
  // Empty if there is no such phase, or no roofline.
  std::optional<Spread> phase_seconds(size_t phase) const;
  std::optional<Spread> roofline_fraction() const;
  // The ratio of speeds, over the rounds that both cases were in; empty if there are none.
  std::optional<Spread> speed_relative_to(const Timing& other) const;
  std::vector<std::string> warnings() const;
};

}  // namespace optbench::bench
