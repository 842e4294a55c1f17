// Sums and averages the ranks' gradients, leaving the final values in the pieces that each owns.
#pragma once

#include <optional>

#include "lib/optim/distributed/group_sum.h"

namespace optbench::optim {

// Every function is collective. A replacement for run_all may call any of the others.
class GradientFinaliser {
 public:
  explicit GradientFinaliser(const RankBuffers& rank);

  // Calls the three sum_ functions in the order below, and then scale(1 / divisor()).
  void run_all();

  // Sums dense gradients over dp_cp, and expert gradients over expt_dp.
  void sum_over_data_parallel();
  // Sums the gradients of the parameters whose placement has is_partial_over_tp.
  void sum_over_tensor_parallel();
  void sum_tied_embeddings();
  // Multiplies the gradients by `factor`, rounding to their dtype.
  void scale(double factor);
  // The number of microbatches or, with a per-token loss, of tokens over dp_cp (at least 1).
  int64_t divisor();

  const RankBuffers& rank() const { return rank_; }

 private:
  friend class DistributedOptimizer;

  const RankBuffers& rank_;
  GroupSum sums_;
  std::vector<GroupSum::Values> partial_;
  std::vector<GroupSum::Values> tied_;
  std::optional<int64_t> tokens_;
};

}  // namespace optbench::optim
