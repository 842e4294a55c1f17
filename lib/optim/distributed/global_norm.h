#pragma once

#include "lib/optim/distributed/rank_buffers.h"

namespace optbench::optim {

// Computes the exact norm of the whole model's gradient. The sum is always reduced over the world,
// so that all ranks clip or skip by the same number.
class GlobalNorm {
 public:
  explicit GlobalNorm(const RankBuffers& rank) : rank_(rank) {}

  // Collective. Fills in request.sum_of_squares and request.zeros.
  void measure(backend::StepPlan& plan, std::span<const kernels::TensorInput> inputs,
               kernels::NormRequest& request);

 private:
  const RankBuffers& rank_;
  std::vector<kernels::TensorInput> counted_;
  std::vector<kernels::TensorInput> replicas_;
};

}  // namespace optbench::optim
