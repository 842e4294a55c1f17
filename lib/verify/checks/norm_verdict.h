// `grad_norm` at every step, for a subject whose norm `reference` does not hold to the bit.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lib/verify/check.h"

namespace optbench::verify {

// The tolerances that upstream tests use.
inline constexpr double kRelativeTolerance = 1e-3;
inline constexpr double kAbsoluteTolerance = 1e-5;

// A norm of norms meets four roundings in its dtype, and a gradient that is clipped by it four
// more.
inline constexpr int kNormRoundings = 4;
inline constexpr const char* kNormOverflowWarning =
    "the norm is infinite where its squares overflow fp32, so such a step is lost, not clipped";

using NormCauses = std::vector<std::pair<double, std::string>>;

// Keeps the first failure, or else the comparison that came nearest to its limit.
class NormVerdict {
 public:
  static double tolerance(double expected, DType dtype, int roundings);

  // `causes` are the values that known mistakes would give.
  void compare(const StepHeader& header, const std::string& what, double expected, double actual,
               double limit, const NormCauses& causes = {});
  void fail_to_skip(const StepHeader& header);

  // It adds nothing if nothing was compared.
  void add_to(Findings& findings) const;

 private:
  void keep(CheckResult result);

  int64_t compared_ = 0;
  std::optional<CheckResult> kept_;
};

// For a live subject that sums its own norm. It gives no result if the subject reports no norm.
std::unique_ptr<Check> make_own_norm_check(const RunLayout& layout);

}  // namespace optbench::verify
