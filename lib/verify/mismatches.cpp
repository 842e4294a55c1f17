#include "lib/verify/mismatches.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "lib/core/text.h"

namespace optbench::verify {

bool same_bits(float a, float b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) ||
         (std::isnan(a) && std::isnan(b));
}

Failure failure_at(const StepHeader& header, const StepSlice& slice, Slot slot, size_t offset,
                   double expected, double actual) {
  return {header.iteration,
          0,
          slice.tensor->name,
          slice.range.begin + static_cast<int64_t>(offset),
          std::string(name_of(slot)),
          expected,
          actual,
          std::nullopt};
}

void Mismatches::compare(const StepHeader& header, const StepSlice& slice, Slot slot,
                         std::span<const float> expected, std::span<const float> actual,
                         std::string_view when) {
  if (expected.size() != actual.size()) throw std::logic_error("compared slices differ in length");
  add_compared(std::ssize(expected));
  if (expected.empty() || std::memcmp(expected.data(), actual.data(), expected.size_bytes()) == 0)
    return;
  int64_t count = 0;
  size_t first = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!same_bits(expected[i], actual[i]) && count++ == 0) first = i;
  }
  if (count == 0) return;
  Failure failure = failure_at(header, slice, slot, first, expected[first], actual[first]);
  failure.state.insert(0, when);
  add_wrong(slice.index, count, failure);
}

void Mismatches::compare(const StepHeader& header, std::string_view what, double expected,
                         double actual) {
  if (expected == actual || (std::isnan(expected) && std::isnan(actual))) return;
  add_wrong(0, 1, {header.iteration, 0, "", 0, std::string(what), expected, actual, std::nullopt});
}

void Mismatches::add_wrong(size_t slice, int64_t count, const Failure& first) {
  const std::lock_guard lock(mutex_);
  wrong_ += count;
  const std::pair place(first.step, static_cast<int64_t>(slice));
  if (!first_ || place < first_place_) {
    first_place_ = place;
    first_ = first;
  }
}

CheckResult Mismatches::bitwise_result(std::string name) const {
  CheckResult result = judge(std::move(name), static_cast<double>(wrong_), 0, compared_);
  result.failure = first_;
  if (first_)
    result.reason =
        fmt::format("{} of {} differ", with_commas(wrong_), counted(compared_, "value"));
  return result;
}

}  // namespace optbench::verify
