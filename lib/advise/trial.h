// One run of some formats on a probe of a job, judged by the drift check.
#pragma once

#include "lib/advise/job.h"
#include "lib/advise/stand_in_gradients.h"

namespace optbench::advise {

struct Trial {
  suite::AxisValues formats;
  std::vector<size_t> families;  // those that are stored in the formats
  Course course = Course::wandering;
  bool decays_lr = false;  // to 0, which shrinks the updates beside the weights' spacing
  // A thorough trial has more blocks, and among them each family's hardest.
  bool is_thorough = false;
};

struct FamilyError {
  double update_error = 0;
  std::string cause;
};

struct TrialResult {
  std::vector<FamilyError> errors;  // for each of the job's families; 0 for one that was left out
  int64_t elements = 0;
  bool has_settled = true;  // false if the error is still on its way to the limit
};

// It uses one thread. Several may run at once.
TrialResult run_trial(const Job& job, const Trial& trial);

}  // namespace optbench::advise
