// Finds arrays by their values, where names do not say which go together.
#pragma once

#include <map>

#include "lib/step/checkpoint/side_by_side.h"
#include "lib/verify/checkpoint/array_comparison.h"

namespace optbench::verify {

class ArrayPrints {
 public:
  explicit ArrayPrints(ThreadPool& pool) : pool_(pool) {}

  // Reads those of the arrays that it has not read before.
  void take(std::span<const subject::Lane> lanes);
  // The array must have been taken.
  const ArrayPrint& of(const subject::SavedArray& array) const { return prints_.at(&array); }

  // Equal for arrays of equal values. Empty for one that is all zero, which would match many.
  using Key = std::pair<int64_t, uint64_t>;
  std::optional<Key> key_of(const subject::SavedArray& array) const;

 private:
  ThreadPool& pool_;
  std::map<const subject::SavedArray*, ArrayPrint> prints_;
};

}  // namespace optbench::verify
