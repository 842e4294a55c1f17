#include "lib/verify/diagnosis/drift_causes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "lib/core/host/vectorised.h"

namespace optbench::verify {
namespace {

OPTBENCH_VECTORISED void count_all_causes(std::span<const float> before,
                                          std::span<const float> unrounded,
                                          std::span<const float> after, StateSums& sums) {
  int stalled = 0;
  int underflowed = 0;
  int saturated = 0;
  for (size_t i = 0; i < before.size(); ++i) {
    const float wanted = std::fabs(unrounded[i] - before[i]);
    const float missed = std::fabs(unrounded[i] - after[i]);
    const float stored = std::fabs(after[i]);
    const int overflows =
        std::max(stored, std::fabs(unrounded[i])) == std::numeric_limits<float>::infinity() ? 1 : 0;
    const int vanishes = (stored == 0 ? 1 : 0) & (missed > 0 ? 1 : 0);
    saturated += overflows;
    underflowed += vanishes;
    stalled += (wanted > 0 ? 1 : 0) & (missed >= wanted ? 1 : 0) & ~(overflows | vanishes);
  }
  sums.updates += std::ssize(before);
  sums.stalled += stalled;
  sums.underflowed += underflowed;
  sums.saturated += saturated;
}

}  // namespace

void count_causes(std::span<const float> before, std::span<const float> unrounded,
                  std::span<const float> after, StateSums& sums) {
  count_all_causes(before, unrounded, after, sums);
}

void sum_magnitudes(std::span<const float> values, std::span<const float> fp32, StateSums& sums) {
  double magnitude = 0;
  double fp32_magnitude = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    if (!std::isfinite(values[i]) || !std::isfinite(fp32[i])) continue;
    magnitude += std::fabs(values[i]);
    fp32_magnitude += std::fabs(fp32[i]);
  }
  sums.magnitude = magnitude;
  sums.fp32_magnitude = fp32_magnitude;
}

std::string describe_causes(const DriftMetrics& metrics) {
  std::vector<std::string> states;
  for (const auto& [state, causes] : metrics.causes) {
    std::vector<std::string> parts;
    const auto mention = [&](double share, double least, const char* name) {
      if (share > least)
        parts.push_back(fmt::format("{:.{}g}% {}", 100 * share, share < 0.1 ? 2 : 3, name));
    };
    mention(causes.stalled, 0.01, "stalled");
    // One second moment lost to underflow is enough to throw its weight far.
    mention(causes.underflowed, state.ends_with("_sq") ? 0 : 0.01, "underflowed");
    mention(causes.saturated, 0, "saturated");
    const double bias = causes.bias.value_or(0);
    if (std::fabs(bias) >= 0.01) parts.push_back(fmt::format("bias {:+.0f}%", 100 * bias));
    if (!parts.empty()) states.push_back(fmt::format("{}: {}", state, fmt::join(parts, ", ")));
  }
  return states.empty() ? "nothing stalled, underflowed or saturated much"
                        : fmt::format("{}", fmt::join(states, "; "));
}

}  // namespace optbench::verify
