// What a format did to one state's updates, which is why a run drifts.
#pragma once

#include <span>
#include <string>

#include "lib/verify/findings.h"

namespace optbench::verify {

// The counts are over all steps, and the sums of magnitudes are those of the last.
struct StateSums {
  int64_t updates = 0;
  int64_t stalled = 0;
  int64_t underflowed = 0;
  int64_t saturated = 0;
  double magnitude = 0;
  double fp32_magnitude = 0;

  void add(const StateSums& other) {
    updates += other.updates;
    stalled += other.stalled;
    underflowed += other.underflowed;
    saturated += other.saturated;
    magnitude += other.magnitude;
    fp32_magnitude += other.fp32_magnitude;
  }

  Causes causes(bool with_bias) const {
    const auto share = [&](int64_t count) {
      return static_cast<double>(count) / static_cast<double>(updates);
    };
    Causes result{share(stalled), share(underflowed), share(saturated), std::nullopt};
    if (with_bias) result.bias = magnitude == fp32_magnitude ? 0 : magnitude / fp32_magnitude - 1;
    return result;
  }
};

// Counts the updates that storing spoilt. `unrounded` is what the update gave, and `after` what was
// stored.
void count_causes(std::span<const float> before, std::span<const float> unrounded,
                  std::span<const float> after, StateSums& sums);
void sum_magnitudes(std::span<const float> values, std::span<const float> fp32, StateSums& sums);

// Words the causes that matter, as in "exp_avg_sq: 64% stalled, bias +41%".
std::string describe_causes(const DriftMetrics& metrics);

}  // namespace optbench::verify
