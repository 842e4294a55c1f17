// How much of a recorded job's update is lost, because its weights are too narrow to take it.
#pragma once

#include <map>

#include "lib/step/step.h"
#include "lib/verify/job_faults.h"

namespace optbench::verify {

// Sums of the magnitudes of exact updates.
struct UpdateSizes {
  double all = 0;
  double lost = 0;  // of weights that stay as they were
};

bool rounds_updates_away(const subject::TensorRecord& tensor);

class LostUpdates {
 public:
  void add(const subject::TensorRecord& tensor, int64_t iteration, UpdateSizes sizes);
  // It is a fault to lose more than half.
  void judge(JobFaults& faults) const;

 private:
  struct Tensor {
    UpdateSizes sizes;
    double elements = 0;
  };

  std::map<std::string, Tensor> tensors_;
  DType dtype_{};
  int64_t first_step_ = kMaxElements;
};

}  // namespace optbench::verify
