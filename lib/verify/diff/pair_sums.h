// How far apart two runs' values are, in norm.
#pragma once

#include <cmath>

#include "lib/core/host/thread_pool.h"
#include "lib/verify/diff/trace_pair.h"

namespace optbench::verify {

// Sums over elements x of the first run, and the same elements y of the second.
struct PairSums {
  double count = 0;
  double first = 0;    // of x^2
  double second = 0;   // of y^2
  double product = 0;  // of x y
  double apart = 0;    // of (y - x)^2

  PairSums& operator+=(const PairSums& other);
  // What the sums would be if the sample were `length` elements of the same kind.
  PairSums scaled_to(double length) const;

  // The k for which k x is nearest to y; 0 if every x is zero.
  double factor() const { return first > 0 ? product / first : 0; }
  // The norm of y - k x.
  double distance_at(double k) const;
  double larger_norm() const { return std::sqrt(std::max(first, second)); }
  // The norm of y - x over the larger of their norms; 0 if they are equal.
  double relative() const { return apart == 0 ? 0 : std::sqrt(apart) / larger_norm(); }
};

// Of the elements that both shards have saved, each run's multiplied by its own scale. An element
// that is the same infinity or NaN in both, as in a mask, is left out.
PairSums sum_pair(const ShardPair& shards, subject::TraceArray array, ThreadPool& pool,
                  const std::array<double, 2>& scales = {1, 1});

}  // namespace optbench::verify
