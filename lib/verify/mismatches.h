// Collects wrong values from several threads, and keeps the same first one whatever their timing.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <span>
#include <tuple>

#include "lib/verify/check.h"

namespace optbench::verify {

// Equal bits, or both NaN.
bool same_bits(float a, float b);

Failure failure_at(const StepHeader& header, const StepSlice& slice, Slot slot, size_t offset,
                   double expected, double actual);

class Mismatches {
 public:
  // Bit for bit. `when` is put before the slot's name in a failure.
  void compare(const StepHeader& header, const StepSlice& slice, Slot slot,
               std::span<const float> expected, std::span<const float> actual,
               std::string_view when = "");
  // For a value of the whole step; call it between sweeps.
  void compare(const StepHeader& header, std::string_view what, double expected, double actual);

  void add_compared(int64_t count) { compared_ += count; }
  void add_wrong(size_t slice, int64_t count, const Failure& first);

  int64_t compared() const { return compared_; }
  int64_t wrong() const { return wrong_; }
  const std::optional<Failure>& first() const { return first_; }
  // Passes only if none was wrong.
  CheckResult bitwise_result(std::string name) const;

 private:
  std::atomic<int64_t> compared_ = 0;
  std::mutex mutex_;
  int64_t wrong_ = 0;
  std::pair<int64_t, int64_t> first_place_;  // step and slice
  std::optional<Failure> first_;
};

}  // namespace optbench::verify
