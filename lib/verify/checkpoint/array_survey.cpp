#include "lib/verify/checkpoint/array_survey.h"

#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "lib/core/host/vectorised.h"
#include "lib/verify/bounds/step_bound.h"

namespace optbench::verify {
namespace {

constexpr uint32_t kMagnitudeBits = 0x7FFFFFFF;
constexpr uint32_t kInfinityBits = 0x7F800000;
constexpr uint32_t kMantissaBits = 0x007FFFFF;

// Integer sums and maxima may be taken in any order, so this loop is vectorised without fast math.
OPTBENCH_VECTORISED void count_kinds(std::span<const float> values, ArraySurvey& survey) {
  uint32_t nans = 0;
  uint32_t infinities = 0;
  uint32_t negatives = 0;
  uint32_t zeros = 0;
  uint32_t all = 0;
  uint32_t largest = 0;
  for (const float value : values) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & kMagnitudeBits;
    nans += magnitude > kInfinityBits ? 1 : 0;
    infinities += magnitude == kInfinityBits ? 1 : 0;
    negatives += value < 0 ? 1 : 0;
    zeros += magnitude == 0 ? 1 : 0;
    all |= bits;
    largest = std::max(largest, magnitude & (magnitude < kInfinityBits ? ~0U : 0U));
  }
  survey.nans = nans;
  survey.infinities = infinities;
  survey.negatives = negatives;
  survey.zeros = zeros;
  survey.bits = all;
  survey.largest = std::bit_cast<float>(largest);
}

// A power of two counts as the top of the binade below it, whose spacing it falls through.
OPTBENCH_VECTORISED int64_t count_mantissas_below(std::span<const float> values, uint32_t limit) {
  uint32_t count = 0;
  for (const float value : values) {
    const auto bits = std::bit_cast<uint32_t>(value);
    count += static_cast<uint32_t>(((bits - 1) & kMantissaBits) < limit) &
             static_cast<uint32_t>((bits & kMagnitudeBits) != 0);
  }
  return count;
}

template <class Test>
Element first_that(std::span<const float> values, int64_t first, Test test) {
  const auto found = std::ranges::find_if(values, test);
  return {first + (found - values.begin()), *found};
}

}  // namespace

void ArraySurvey::add(const ArraySurvey& later) {
  count += later.count;
  nans += later.nans;
  infinities += later.infinities;
  negatives += later.negatives;
  zeros += later.zeros;
  bits |= later.bits;
  largest = std::max(largest, later.largest);
  squares += later.squares;
  if (!first_non_finite) first_non_finite = later.first_non_finite;
  if (!first_negative) first_negative = later.first_negative;
}

double ArraySurvey::rms() const {
  return count == 0 ? 0 : std::sqrt(squares / static_cast<double>(count));
}

// Separate partial sums let the loop be vectorised without fast math.
OPTBENCH_VECTORISED double sum_of_squares(std::span<const float> values) {
  std::array<double, 16> sums{};
  size_t at = 0;
  for (; at + sums.size() <= values.size(); at += sums.size()) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += double{values[at + i]} * values[at + i];
  }
  for (; at < values.size(); ++at) sums[0] += double{values[at]} * values[at];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

ArraySurvey survey_of(std::span<const float> values, int64_t first) {
  ArraySurvey survey;
  survey.count = std::ssize(values);
  count_kinds(values, survey);
  survey.squares = sum_of_squares(values);
  if (!survey.is_finite())
    survey.first_non_finite = first_that(values, first, [](float x) { return !std::isfinite(x); });
  if (survey.negatives > 0)
    survey.first_negative = first_that(values, first, [](float x) { return x < 0; });
  return survey;
}

DType grid_of(const subject::SavedArray& array, const ArraySurvey& survey) {
  if (!array.format.lossless() || survey.is_zero()) return array.format.dtype;
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    if ((survey.bits & (kMantissaBits >> traits(dtype).mantissa_bits)) == 0) return dtype;
  }
  return DType::fp32;
}

// A value of significand s, from 1 to 2, falls by (1 - decay) s, and half its spacing is u.
int64_t count_stalled(std::span<const float> values, double decay, DType dtype) {
  const double significand = std::min(unit_roundoff(dtype) / (1 - decay), 2.0);
  if (!(significand > 1)) return 0;
  return count_mantissas_below(values, static_cast<uint32_t>(std::ldexp(significand - 1, 23)));
}

}  // namespace optbench::verify
