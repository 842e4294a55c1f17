// What one pass over a saved array shows of it alone.
#pragma once

#include "lib/step/checkpoint/checkpoint.h"

namespace optbench::verify {

struct Element {
  int64_t index = 0;
  float value = 0;
};

struct ArraySurvey {
  int64_t count = 0;
  int64_t nans = 0;
  int64_t infinities = 0;
  int64_t negatives = 0;
  int64_t zeros = 0;
  uint32_t bits = 0;  // of all values, joined by OR
  float largest = 0;  // of the finite magnitudes
  double squares = 0;
  std::optional<Element> first_non_finite;
  std::optional<Element> first_negative;

  // `later` must be of the elements that follow this survey's.
  void add(const ArraySurvey& later);
  bool is_finite() const { return nans + infinities == 0; }
  bool is_zero() const { return zeros == count; }
  double rms() const;
};

// `first` is the index of values[0].
ArraySurvey survey_of(std::span<const float> values, int64_t first);

// The format whose rounding the array has had: the declared one, or for an fp32 array the narrower
// dtype that holds all of its values.
DType grid_of(const subject::SavedArray& array, const ArraySurvey& survey);

// How many values that are not zero stay as they are when multiplied by `decay` and rounded to
// nearest in `dtype`.
int64_t count_stalled(std::span<const float> values, double decay, DType dtype);

// In double, so that the squares of small values do not underflow.
double sum_of_squares(std::span<const float> values);

}  // namespace optbench::verify
