// What one pass over two saved arrays, side by side, shows of how they differ.
#pragma once

#include "lib/verify/checkpoint/array_survey.h"

namespace optbench::verify {

struct ArrayComparison {
  struct Place {
    int64_t index = 0;
    float first = 0;
    float second = 0;
  };

  ArraySurvey second;
  int64_t differing = 0;  // all NaNs count as equal, and so do both zeros
  std::optional<Place> earliest;
  int64_t latest = 0;  // the index of the last that differs
  // Of the differing elements, how many of the second are zero, or are the first's value rounded to
  // nearest in bf16 or fp16, or cut to bf16; and how many of the first are the second's in bf16.
  int64_t zeroed = 0;
  int64_t rounded_to_bf16 = 0;
  int64_t rounded_to_fp16 = 0;
  int64_t cut_to_bf16 = 0;
  int64_t widened = 0;
  double error_squares = 0;

  // `later` must be of the elements that follow this comparison's.
  void add(const ArrayComparison& later);
};

// `first` is the index of a[0] and b[0].
ArrayComparison compare_values(std::span<const float> a, std::span<const float> b, int64_t first);

// Sums of hashes of the values after rounding to bf16, so that they survive a conversion to it.
struct ArrayPrint {
  uint64_t in_order = 0;
  uint64_t in_any_order = 0;
  ArraySurvey survey;

  void add(const ArrayPrint& later);
};

ArrayPrint print_of(std::span<const float> values, int64_t first);

}  // namespace optbench::verify
