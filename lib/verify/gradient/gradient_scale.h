// Explains the multiple c that a job's gradients are of their passes' sum: by the mean over ranks,
// the loss scale and the clipping. A job may scale as it likes, so a multiple that is unexplained
// fails only if the trainer undertook another, or the loss scale or a wrong limit accounts for it.
#pragma once

#include <map>
#include <vector>

#include "lib/verify/gradient/multiple.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {

struct StepScale {
  int64_t step = 0;
  // c, without the clipping calls that were seen, times what the optimizer multiplies by itself.
  Multiples multiples;
  int64_t ranks = 1;
  int64_t passes = 1;
  double loss_scale = 1;
  // What the losses were multiplied by, the loss scale included, for the passes that show it.
  std::vector<double> loss_factors = {};
  std::optional<double> promised = std::nullopt;  // the trainer's own factor
  double max_norm = 0;                            // of a clipping that no call shows
  std::optional<double> reported_norm = std::nullopt;
  double next_loss_scale = 1;  // that a trainer changes the loss scale to within the step
};

// The norm of the whole gradient that the optimizer used.
struct UsedNorm {
  double value = 0;
  // A trainer reports no norm and asks for a limit above this, so its clipping explains no factor.
  bool is_below_limit = false;
};
using UsedNorms = std::map<int64_t, UsedNorm>;  // by step

void judge_scales(const std::vector<StepScale>& steps, const UsedNorms& norms, JobFaults& faults,
                  Findings& findings);

}  // namespace optbench::verify
