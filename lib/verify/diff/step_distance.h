// Measures how far apart two runs are at one step.
#pragma once

#include "lib/verify/diff/pair_sums.h"

namespace optbench::verify {

// Each tensor's sums are scaled from its sample to its whole length.
struct StepDistance {
  // `norms` are the two whole gradients' before clipping, where they are known.
  StepDistance(const TracePair& traces, int64_t iteration,
               const std::array<std::optional<double>, 2>& norms, ThreadPool& pool);

  int64_t step;
  std::string other_setting;  // the first that differs, in words; empty if none does
  std::set<std::string> unpaired;
  // The gradients are unscaled, and as they were before clipping. A skipped step has none.
  std::map<std::string, PairSums> gradients;
  PairSums gradient;  // of all tensors
  // The second's norm over the first's. Unlike the sums, it covers the elements outside the sample.
  std::optional<double> norm_ratio;
  // A gradient is clipped, and its trace does not have its norm from before that.
  bool hides_factor = false;
  // As the step begins. A weight is its master, if it has one.
  PairSums weights;
  PerSlot<PairSums> moments = {};
  // By trace: the coarsest format of its backward pass, its gradients and its state.
  std::array<DType, 2> coarsest{DType::fp32, DType::fp32};
};

}  // namespace optbench::verify
