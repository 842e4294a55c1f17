// From each rank's own gradients to the logical ones, in the pieces that it owns.
#pragma once

#include <optional>

#include "lib/optim/distributed/group_sum.h"

namespace optbench::optim {

// Every function is collective. A replacement for run_all may call any of the others.
class GradientFinaliser {
 public:
  explicit GradientFinaliser(const RankBuffers& rank);

  // The next four, in order, the last with 1 / divisor().
  void run_all();

  // Over dp_cp, and experts over expt_dp.
  void sum_over_data_parallel();
  // Of the parameters that are partial over tp.
  void sum_over_tensor_parallel();
  void sum_tied_embeddings();
  // It rounds to the gradient's dtype.
  void scale(double factor);
  // The microbatches; or with a per-token loss the last stage's tokens over dp_cp, but at least 1.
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
