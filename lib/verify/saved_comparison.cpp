#include "lib/verify/saved_comparison.h"

#include <cstring>

namespace optbench::verify {
namespace {

SavedDifference compare_part(const SavedValues& expected, const SavedValues& actual,
                             const subject::Overlap& part, bool looks_closely) {
  std::vector<float> a(static_cast<size_t>(part.length));
  std::vector<float> b(a.size());
  expected.file.read(expected.tensor, expected.array, part.first, a);
  actual.file.read(actual.tensor, actual.array, part.second, b);
  SavedDifference result;
  result.compared = part.length;
  if (!looks_closely && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0)
    return result;
  for (size_t i = 0; i < a.size(); ++i) {
    result.squared_expected += double{a[i]} * a[i];
    result.squared_actual += double{b[i]} * b[i];
    result.is_zeroed = result.is_zeroed && b[i] == 0;
    if (same_bits(a[i], b[i])) continue;
    result.squared_error += (double{a[i]} - b[i]) * (double{a[i]} - b[i]);
    if (result.wrong++ > 0) continue;
    result.first.index =
        actual.file.extent(actual.tensor).logical(part.second + static_cast<int64_t>(i));
    result.first.expected = a[i];
    result.first.actual = b[i];
  }
  result.is_bf16_rounding = is_rounding_of(DType::bf16, a, b);
  result.is_fp16_rounding = is_rounding_of(DType::fp16, a, b);
  return result;
}

}  // namespace

SavedDifference compare_saved(const SavedValues& expected, const SavedValues& actual,
                              const std::string& state, ThreadPool& pool) {
  const std::vector<subject::Overlap> parts =
      overlaps_in_parts(expected.file.extent(expected.tensor), actual.file.extent(actual.tensor));
  SavedDifference all;
  // Equal arrays are the rule, and need none of the sums.
  for (const bool looks_closely : {false, true}) {
    if (looks_closely && all.wrong == 0) break;
    std::vector<SavedDifference> results(parts.size());
    pool.for_each(parts.size(), [&](size_t index, size_t /*thread*/) {
      results[index] = compare_part(expected, actual, parts[index], looks_closely);
    });
    all = {};
    for (const SavedDifference& part : results) {
      if (all.wrong == 0) all.first = part.first;
      all.compared += part.compared;
      all.wrong += part.wrong;
      all.squared_error += part.squared_error;
      all.squared_expected += part.squared_expected;
      all.squared_actual += part.squared_actual;
      all.is_zeroed = all.is_zeroed && part.is_zeroed;
      all.is_bf16_rounding = all.is_bf16_rounding && part.is_bf16_rounding;
      all.is_fp16_rounding = all.is_fp16_rounding && part.is_fp16_rounding;
    }
  }
  all.first.step = actual.file.header.iteration;
  all.first.rank = actual.file.header.rank;
  all.first.tensor = actual.file.tensors[actual.tensor].name;
  all.first.state = state;
  return all;
}

bool SavedVerdict::add(const SavedDifference& difference) {
  total_.compared += difference.compared;
  total_.wrong += difference.wrong;
  if (total_.first || difference.wrong == 0) return false;
  total_.first = difference.first;
  return true;
}

void SavedVerdict::add_count(const subject::StepHeader& header, const std::string& tensor,
                             const std::string& state, int64_t expected, int64_t actual,
                             const std::string& why) {
  if (expected == actual) return;
  Failure failure =
      failure_of_step(header, state, static_cast<double>(expected), static_cast<double>(actual));
  failure.tensor = tensor;
  if (add(SavedDifference::of_one(failure))) cause = why;
}

CheckResult SavedVerdict::result(const std::string& check) const {
  CheckResult result = total_.bitwise_result(check);
  if (result.failure) result.cause = cause;
  return result;
}

}  // namespace optbench::verify
