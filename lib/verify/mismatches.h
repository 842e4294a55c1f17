// Collects wrong values from several threads and ranks, and keeps the same first one whatever their
// timing.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <span>

#include "lib/verify/check.h"

namespace optbench::verify {

// Equal bits, or both NaN.
bool same_bits(float a, float b);
bool same_values(std::span<const float> a, std::span<const float> b);
// Rounds to the nearest value of the dtype.
bool is_rounding_of(DType dtype, std::span<const float> exact, std::span<const float> rounded);

Failure failure_at(const StepHeader& header, const StepSlice& slice, std::string_view state,
                   size_t offset, double expected, double actual);

// Gives all ranks the failure that one of them has.
std::optional<Failure> failure_of_rank(const RunLayout& layout, const std::optional<Failure>& own,
                                       int rank);

class Mismatches {
 public:
  struct Total {
    int64_t compared = 0;
    int64_t wrong = 0;
    std::optional<Failure> first;

    // The result passes only if no value was wrong.
    CheckResult bitwise_result(std::string name) const;
  };

  // Compares bit for bit, and gives true if any value differs.
  // Within a step, the failure with the lowest `order` is first.
  bool compare(std::span<const float> expected, std::span<const float> actual, size_t order,
               const std::function<Failure(size_t index)>& failure_for);
  // `when` is put before the state's name in a failure.
  bool compare(const StepHeader& header, const StepSlice& slice, std::string_view state,
               std::span<const float> expected, std::span<const float> actual,
               std::string_view when = "");
  bool compare(const StepHeader& header, const StepSlice& slice, Slot slot,
               std::span<const float> expected, std::span<const float> actual,
               std::string_view when = "") {
    return compare(header, slice, name_of(slot), expected, actual, when);
  }
  // These two are for values of the whole step; call them between sweeps.
  void compare(const StepHeader& header, std::string_view what, double expected, double actual);
  void compare(const StepHeader& header, const subject::StepReport& expected,
               const subject::StepReport& actual, const std::string& when);

  void add_compared(int64_t count) { compared_ += count; }
  void add_wrong(size_t order, int64_t count, const Failure& first);

  // total and bitwise_result add up all the ranks, so every rank must call them.
  Total total(const RunLayout& layout) const;
  CheckResult bitwise_result(std::string name, const RunLayout& layout) const {
    return total(layout).bitwise_result(std::move(name));
  }

 private:
  std::atomic<int64_t> compared_ = 0;
  std::mutex mutex_;
  int64_t wrong_ = 0;
  std::tuple<int64_t, int, size_t> first_place_;  // step, rank and order
  std::optional<Failure> first_;
};

}  // namespace optbench::verify
