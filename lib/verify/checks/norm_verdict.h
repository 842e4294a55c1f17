// `grad_norm` at every step, for a subject whose norm `reference` does not hold to the bit.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lib/verify/check.h"

namespace optbench::verify {

// The tolerances that upstream tests use.
inline constexpr double kRelativeTolerance = 1e-3;
inline constexpr double kAbsoluteTolerance = 1e-5;

// A norm of norms is rounded four times in its dtype; clipping by it adds four more roundings.
inline constexpr int kNormRoundings = 4;
inline constexpr const char* kNormOverflowWarning =
    "the norm is infinite where its squares overflow fp32, so such a step is lost, not clipped";

// What clipping multiplies a gradient of this norm by. A max_norm of 0 means no clipping.
inline double clip_factor(double max_norm, double norm) {
  return max_norm > 0 ? std::min(1.0, max_norm / (norm + 1e-6)) : 1;
}

// The values that known mistakes would give, each with the words for its mistake.
using NormCauses = std::vector<std::pair<double, std::string>>;

// Keeps the first failure, or else the comparison that came nearest to its limit.
class NormVerdict {
 public:
  // The limit on the error of a norm that has been rounded so many times in `dtype`.
  static double tolerance(double expected, DType dtype, int roundings);

  void compare(const StepHeader& header, const std::string& what, double expected, double actual,
               double limit, const NormCauses& causes = {});
  // Fails a step that was applied although its gradient is not finite.
  void fail_to_skip(const StepHeader& header);

  // Adds the `grad_norm` result, unless nothing was compared.
  void add_to(Findings& findings) const;

 private:
  void keep(CheckResult result);

  int64_t compared_ = 0;
  std::optional<CheckResult> kept_;
};

}  // namespace optbench::verify
