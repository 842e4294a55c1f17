// From a sum of squares to the gradient norm, the clip factor and the decision to skip.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/codecs.h"

namespace optbench::kernels {

struct NormRequest {
  double max_norm = 0;  // 0: no clipping
  double loss_scale = 1;
  // If false, the gradients are not read, and the caller's `sum_of_squares` and `zeros` are used. A
  // sum of 0 then means that the step is neither clipped nor skipped.
  bool measure = true;
  double sum_of_squares = 0;
  int64_t zeros = 0;
};

// One rank's share of the gradient norm.
struct PartialNorm {
  double sum_of_squares = 0;
  int64_t depth = 0;  // the most additions that any term passed through
  int64_t zeros = 0;
};

struct StepOutcome {
  float grad_norm = 0;
  float grad_scale = 1;
  int64_t zeros = 0;  // how many stored gradient elements are zero
  bool skipped = false;
  bool summed_exactly = false;
};

OPTBENCH_INLINE float norm_of(double sum_of_squares, double loss_scale) {
  return static_cast<float>(sqrt(sum_of_squares) / loss_scale);
}

// Squares of fp32 values are exact in double and never negative, so a sum in which no term passes
// through more than `depth` additions is within depth * 2^-53 of the truth, to first order. Twice
// that covers the higher orders and the roundings here. norm_of is monotonic: if both ends of the
// interval give one norm, so does the exact sum.
OPTBENCH_INLINE bool needs_exact_sum(double rounded_sum, int64_t depth, double loss_scale) {
  const double slack = static_cast<double>(depth + 2) * 0x1p-52;
  return norm_of(rounded_sum * (1 - slack), loss_scale) <
         norm_of(rounded_sum * (1 + slack), loss_scale);
}

OPTBENCH_INLINE StepOutcome decide_step(double sum_of_squares, const NormRequest& request) {
  StepOutcome outcome;
  outcome.zeros = request.zeros;
  outcome.grad_norm = norm_of(sum_of_squares, request.loss_scale);
  outcome.skipped = (bits_of(outcome.grad_norm) & kMagnitudeMask) >= kInfinityBits;
  double clip = 1;
  if (request.max_norm > 0 && !outcome.skipped) {
    clip = lesser(1.0, request.max_norm / (static_cast<double>(outcome.grad_norm) + 1e-6));
  }
  outcome.grad_scale = static_cast<float>(clip / request.loss_scale);
  return outcome;
}

}  // namespace optbench::kernels
