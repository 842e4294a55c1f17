// What the bounds of Adafactor and LAMB share: the errors of long sums, and of a step size that is
// made of them.
#pragma once

#include <algorithm>
#include <cmath>

#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {

// The relative error of an fp32 sum of `count` terms that are not negative is at most the number of
// additions that one term meets, in roundoffs. A short sum may be in any order. A long one is taken
// to have at least eight partial sums, as PyTorch's on a CPU has, and to be no more than 1/16 off.
inline double error_of_sum(int64_t count) {
  const int64_t depth = std::clamp(count / 8, std::min<int64_t>(count, 1 << 16), int64_t{1} << 20);
  return static_cast<double>(depth) * kFp32Roundoff;
}

// A relative error as one of the logarithm, so that those of a product or a quotient add up.
inline double in_logarithm(double relative) {
  return relative < 1 ? -std::log1p(-relative) : kInfinity;
}

// The relative error of an average of terms that are not negative, and have the relative error
// `term_error`. With a beta of 0 nothing is left of the old value.
inline double error_of_average(const Roundoff& roundoff, double beta, double term_error) {
  const Roundoff::Average average = roundoff.of_average(beta);
  return roundoff.rounding + std::max(beta > 0 ? average.old_value / beta : 0,
                                      average.new_value / (1 - beta) + term_error);
}

// Where an honest implementation's value of a quantity that is not negative may lie.
struct Interval {
  // Those whose logarithm is within `error` of a value from `low` to `high`.
  static Interval around(double low, double high, double error) {
    return {std::max(low, 0.0) * std::exp(-error), high * std::exp(error)};
  }
  double distance_from(double value) const { return std::max(high - value, value - low); }

  double low;
  double high;
};

// Of the RMS of a tensor that is off by an RMS of `error`, as a norm over the root of a count.
inline Interval rms_interval(const Roundoff& roundoff, double rms, double error, int64_t count) {
  // Squares may be flushed to zero.
  const double flushed = rms + error > 0 ? std::sqrt(kFlushedToZero) : 0;
  return Interval::around(
      rms - error - flushed, rms + error,
      in_logarithm(error_of_sum(count)) / 2 + 3 * roundoff.rounding + kFastMath);
}

// Why a rule that needs `update.means` cannot bound the weights; empty if that is not the reason.
inline std::string_view why_means_fail(const reference::Update& update, const Roundoff& roundoff) {
  const reference::TensorMeans* means = update.means.get();
  if (means == nullptr) return "the sums over the whole tensor are not at hand";
  if (roundoff.dtype == DType::fp16) return "its squares underflow in fp16 arithmetic";
  const double largest = (means->weights + means->directions + means->magnitudes + means->squares) *
                         static_cast<double>(means->elements);
  if (!(largest < traits(DType::fp32).max / 4))
    return "its sums over the whole tensor are missing, or overflow";
  return "";
}

}  // namespace optbench::verify
