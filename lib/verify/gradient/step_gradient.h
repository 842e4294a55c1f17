// Judges one step's gradients: each is a multiple of its passes' sum, and all have one multiple.
#pragma once

#include "lib/verify/gradient/multiple.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {

inline constexpr const char* kNotTheSum = "the gradient is not the sum of the backward passes";

struct StepGradient {
  std::vector<JobFault> faults;
  int64_t compared = 0;  // probes
  Multiples multiples;   // of the gradients that agree
  int64_t ranks = 1;     // the most whose passes are summed for one tensor
  int64_t passes = 0;    // that the gradient holds
  // The first passes of the step that the job cleared, with no other optimizer's step or overflow
  // to show why. Now and then that is a dry run or a batch that was dropped.
  int64_t discarded = 0;
  int64_t handed_over = 0;  // the first passes, if they were another optimizer's and were cleared
  int64_t leaked = 0;       // the same, if they are still in the gradient
  std::optional<double> clamp;   // the magnitude that elements were clamped to
  bool is_rounded = false;       // the sum went through 16 bits, which nothing declared
  bool may_hide_a_pass = false;  // the bound is wider than one pass's share
  std::map<std::string, std::string> unseen;  // by name: why a tensor's gradient is not judged
  std::vector<std::string> judged;            // the names of the others
};

// `last` is the step before, if it was recorded. Tensors that --allow leaves out are passed over.
StepGradient judge_step_gradient(int64_t step, StepLedger& ledger, const StepLedger* last,
                                 JobFaults& allowances);

}  // namespace optbench::verify
