#include "lib/verify/checkpoint/array_comparison.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "lib/core/host/vectorised.h"
#include "lib/reference/rounding.h"

namespace optbench::verify {
namespace {

std::vector<float> rounded_copy(std::span<const float> values, DType dtype) {
  std::vector<float> copy(values.begin(), values.end());
  reference::round_nearest(dtype, copy);
  return copy;
}

bool are_alike(float a, float b) { return (a == b) || (std::isnan(a) && std::isnan(b)); }

// How many elements differ between a and b, and are equal between x and y.
OPTBENCH_VECTORISED int64_t count_explained(std::span<const float> a, const float* b,
                                            const float* x, const float* y) {
  uint32_t count = 0;
  for (size_t i = 0; i < a.size(); ++i)
    count += static_cast<uint32_t>(a[i] != b[i]) & static_cast<uint32_t>(x[i] == y[i]);
  return count;
}

OPTBENCH_VECTORISED void count_differing(std::span<const float> a, const float* b,
                                         float* __restrict errors, ArrayComparison& comparison) {
  uint32_t differing = 0;
  uint32_t zeroed = 0;
  uint32_t cut = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    const uint32_t differs = are_alike(a[i], b[i]) ? 0 : 1;
    const uint32_t upper = std::bit_cast<uint32_t>(a[i]) & 0xFFFF0000;
    differing += differs;
    zeroed += differs & static_cast<uint32_t>(b[i] == 0);
    cut += differs & static_cast<uint32_t>(std::bit_cast<uint32_t>(b[i]) == upper);
    errors[i] = a[i] - b[i];
  }
  comparison.differing = differing;
  comparison.zeroed = zeroed;
  comparison.cut_to_bf16 = cut;
}

// The finaliser of MurmurHash3.
uint32_t scrambled(uint32_t word) {
  word = (word ^ (word >> 16)) * 0x85EBCA6B;
  word = (word ^ (word >> 13)) * 0xC2B2AE35;
  return word ^ (word >> 16);
}

OPTBENCH_VECTORISED void add_hashes(std::span<const float> values, uint32_t first,
                                    ArrayPrint& print) {
  uint64_t in_order = 0;
  uint64_t in_any_order = 0;
  for (uint32_t i = 0; i < static_cast<uint32_t>(values.size()); ++i) {
    // Adding zero turns a negative zero into a positive one.
    const uint32_t hash = scrambled(std::bit_cast<uint32_t>(values[i] + 0.0F));
    in_any_order += hash;
    in_order += scrambled(hash + first + i);
  }
  print.in_order = in_order;
  print.in_any_order = in_any_order;
}

}  // namespace

void ArrayComparison::add(const ArrayComparison& later) {
  second.add(later.second);
  differing += later.differing;
  if (!earliest) earliest = later.earliest;
  if (later.earliest) latest = later.latest;
  zeroed += later.zeroed;
  rounded_to_bf16 += later.rounded_to_bf16;
  rounded_to_fp16 += later.rounded_to_fp16;
  cut_to_bf16 += later.cut_to_bf16;
  widened += later.widened;
  error_squares += later.error_squares;
}

ArrayComparison compare_values(std::span<const float> a, std::span<const float> b, int64_t first) {
  ArrayComparison comparison;
  comparison.second = survey_of(b, first);
  if (std::memcmp(a.data(), b.data(), a.size_bytes()) == 0) return comparison;
  std::vector<float> errors(a.size());
  count_differing(a, b.data(), errors.data(), comparison);
  if (comparison.differing == 0) return comparison;
  const auto [in_a, in_b] = std::ranges::mismatch(a, b, &are_alike);
  comparison.earliest = {first + (in_a - a.begin()), *in_a, *in_b};
  comparison.latest =
      first + (a.rend() - std::mismatch(a.rbegin(), a.rend(), b.rbegin(), &are_alike).first) - 1;
  comparison.rounded_to_bf16 =
      count_explained(a, b.data(), rounded_copy(a, DType::bf16).data(), b.data());
  comparison.rounded_to_fp16 =
      count_explained(a, b.data(), rounded_copy(a, DType::fp16).data(), b.data());
  comparison.widened = count_explained(a, b.data(), a.data(), rounded_copy(b, DType::bf16).data());
  comparison.error_squares = sum_of_squares(errors);
  return comparison;
}

void ArrayPrint::add(const ArrayPrint& later) {
  in_order += later.in_order;
  in_any_order += later.in_any_order;
  survey.add(later.survey);
}

ArrayPrint print_of(std::span<const float> values, int64_t first) {
  ArrayPrint print;
  add_hashes(rounded_copy(values, DType::bf16), static_cast<uint32_t>(first), print);
  print.survey = survey_of(values, first);
  return print;
}

}  // namespace optbench::verify
