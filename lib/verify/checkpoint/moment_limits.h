// What any sequence of gradients leaves true of a rule's moving averages. moment_limits.cpp
// derives each limit.
#pragma once

#include "lib/step/checkpoint/checkpoint.h"

namespace optbench::verify {

// The count to use where it is not known. Each limit is then that of an endless run.
inline constexpr int64_t kEndlessRun = kMaxElements;

// A tensor's average of its gradients, m, and of their squares, v.
struct MomentPair {
  const subject::SavedArray* first = nullptr;
  const subject::SavedArray* second = nullptr;
  double beta1 = 0;    // the largest that the schedule gives it
  double weight1 = 0;  // the most that a new gradient has in m
  double beta2 = 0;
  double eps = 0;
  bool has_fixed_beta1 = true;
  bool is_debiased = false;

  // Under a scale, only the largest value that it covers is stored with a small relative error. The
  // limits are then on the largest magnitudes of this many elements: 1, a block, or kPerTensor.
  int cover() const;
  // What is added to v, and taken off |m|, for values too small for their format.
  float second_floor() const;
  float first_floor() const;
  // The most that |m| / sqrt(v) can be after `count` updates from zero. `grid` is the coarser
  // rounding of the two arrays.
  double ratio_limit(int64_t count, DType grid) const;
};

// Empty if the tensor does not keep both averages, each with a value for every weight.
std::optional<MomentPair> moment_pair(const subject::SavedTensor& tensor,
                                      const subject::SavedGroup& group);

// The elements over which the limits on arrays of these formats must take maxima, as
// MomentPair::cover gives it.
int cover_of(const SlotFormat& a, const SlotFormat& b);

// The least that a second moment of that format can lose to underflow, added to it in each limit.
float underflow_floor(const SlotFormat& format, double beta);

// The most that one update's arithmetic and storage change a value by, relative to its terms.
double error_of_update(DType grid, bool is_scaled);

// A restart may pass fp32 state through bf16 once, which leaves no mark after the next update.
inline constexpr double kOnePassThroughBf16 = 0x1p-7;

DType coarser(DType a, DType b);

// The largest magnitude of each `cover` elements. With a cover of 1, those are the magnitudes.
std::vector<float> maxima_of(std::span<const float> values, int cover);

}  // namespace optbench::verify
