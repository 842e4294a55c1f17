#pragma once

#include "lib/optim/distributed/rank_buffers.h"

namespace optbench::optim {

// The exact norm of the logical gradient. It is always reduced over the world, so that all ranks
// take one decision from the same numbers.
class GlobalNorm {
 public:
  explicit GlobalNorm(const RankBuffers& rank) : rank_(rank) {}

  // Collective. It fills in the request's sum and zeros.
  void measure(backend::StepPlan& plan, std::span<const kernels::TensorInput> inputs,
               kernels::NormRequest& request);

 private:
  const RankBuffers& rank_;
  std::vector<kernels::TensorInput> counted_;
  std::vector<kernels::TensorInput> replicas_;
};

}  // namespace optbench::optim
