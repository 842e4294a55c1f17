#include "lib/verify/mismatches.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "lib/core/text.h"
#include "lib/reference/rounding.h"

namespace optbench::verify {

bool same_bits(float a, float b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) ||
         (std::isnan(a) && std::isnan(b));
}

bool same_values(std::span<const float> a, std::span<const float> b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), &same_bits);
}

bool is_rounding_of(DType dtype, std::span<const float> exact, std::span<const float> rounded) {
  std::vector<float> nearest(exact.begin(), exact.end());
  reference::round_nearest(dtype, nearest);
  return same_values(nearest, rounded);
}

Failure failure_at(const StepHeader& header, const StepSlice& slice, std::string_view state,
                   size_t offset, double expected, double actual) {
  const int64_t element = slice.tensor->logical(slice.range.begin + static_cast<int64_t>(offset));
  return {header.iteration, header.rank, slice.tensor->name, element, std::string(state),
          expected,         actual};
}

std::optional<Failure> failure_of_rank(const RunLayout& layout, const std::optional<Failure>& own,
                                       int rank) {
  if (layout.peers == nullptr) return own;
  const Failure sent = rank == layout.peers->rank() ? own.value() : Failure{};
  const auto from = static_cast<size_t>(rank);
  const auto value = [&](auto field) { return layout.from_each_rank("a failure", field)[from]; };
  const auto text = [&](const std::string& field) {
    return comm::gather_texts(*layout.peers, "a failure", field)[from];
  };
  // Braces evaluate in order, so all ranks make these calls alike.
  return Failure{value(sent.step),   value(sent.rank),  text(sent.tensor),
                 value(sent.index),  text(sent.state),  value(sent.expected),
                 value(sent.actual), value(sent.bound), value(sent.against)};
}

bool Mismatches::compare(std::span<const float> expected, std::span<const float> actual,
                         size_t order, const std::function<Failure(size_t)>& failure_for) {
  if (expected.size() != actual.size()) throw std::logic_error("compared slices differ in length");
  add_compared(std::ssize(expected));
  if (expected.empty() || std::memcmp(expected.data(), actual.data(), expected.size_bytes()) == 0)
    return false;
  int64_t count = 0;
  size_t first = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!same_bits(expected[i], actual[i]) && count++ == 0) first = i;
  }
  if (count > 0) add_wrong(order, count, failure_for(first));
  return count > 0;
}

bool Mismatches::compare(const StepHeader& header, const StepSlice& slice, std::string_view state,
                         std::span<const float> expected, std::span<const float> actual,
                         std::string_view when) {
  const auto failure_for = [&](size_t i) {
    return failure_at(header, slice, fmt::format("{}{}", when, state), i, expected[i], actual[i]);
  };
  return compare(expected, actual, slice.index, std::cref(failure_for));
}

void Mismatches::compare(const StepHeader& header, std::string_view what, double expected,
                         double actual) {
  if (expected == actual || (std::isnan(expected) && std::isnan(actual))) return;
  add_wrong(0, 1, failure_of_step(header, std::string(what), expected, actual));
}

void Mismatches::compare(const StepHeader& header, const subject::StepReport& expected,
                         const subject::StepReport& actual, const std::string& when) {
  compare(header, when + "loss_scale", expected.loss_scale.value_or(1),
          actual.loss_scale.value_or(1));
  compare(header, when + "skipped", expected.skipped ? 1 : 0, actual.skipped ? 1 : 0);
  compare(header, when + "grad_norm", expected.grad_norm.value_or(0), actual.grad_norm.value_or(0));
  compare(header, when + "num_zeros", static_cast<double>(expected.num_zeros.value_or(0)),
          static_cast<double>(actual.num_zeros.value_or(0)));
}

void Mismatches::add_wrong(size_t order, int64_t count, const Failure& first) {
  const std::lock_guard lock(mutex_);
  wrong_ += count;
  const std::tuple place(first.step, first.rank, order);
  if (!first_ || place < first_place_) {
    first_place_ = place;
    first_ = first;
  }
}

Mismatches::Total Mismatches::total(const RunLayout& layout) const {
  struct Counts {
    int64_t compared;
    int64_t wrong;
    int64_t first_step;
  };
  Total total;
  std::optional<std::pair<int64_t, int>> earliest;
  int rank = 0;
  for (const Counts& counts : layout.from_each_rank(
           "a check's counts", Counts{compared_, wrong_, std::get<0>(first_place_)})) {
    total.compared += counts.compared;
    total.wrong += counts.wrong;
    if (counts.wrong > 0 && (!earliest || counts.first_step < earliest->first))
      earliest = {counts.first_step, rank};
    ++rank;
  }
  if (earliest) total.first = failure_of_rank(layout, first_, earliest->second);
  return total;
}

CheckResult Mismatches::Total::bitwise_result(std::string name) const {
  CheckResult result = judge(std::move(name), static_cast<double>(wrong), 0, compared);
  result.failure = first;
  if (first)
    result.reason = fmt::format("{} of {} differ", with_commas(wrong), counted(compared, "value"));
  return result;
}

}  // namespace optbench::verify
