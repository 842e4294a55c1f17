// The reference's version of what decides a step besides the tensors' values: the schedule, the
// loss scale and the step counts.
#pragma once

#include <cstdint>
#include <vector>

#include "lib/core/hyperparameters.h"
#include "lib/core/loss_scaling.h"
#include "lib/core/schedule.h"

namespace optbench::reference {

// A group's settings after `applied` steps, with its schedule and multipliers applied.
Hyperparameters values_in_force(const ParamGroup& group, const Schedule& schedule, int64_t applied);

class Controller {
 public:
  Controller(const LossScaling& scaling, size_t tensors)
      : scaling_(scaling), loss_scale_(scaling.scale), updates_(tensors) {}

  int64_t applied() const { return applied_; }
  int64_t updates_of(size_t tensor) const { return updates_[tensor]; }
  double loss_scale() const { return loss_scale_; }

  // `steps` has each tensor's step number t in this step, or 0 if it had no gradient.
  void record(bool skipped, const std::vector<int64_t>& steps);

 private:
  LossScaling scaling_;
  double loss_scale_;
  int64_t overflows_since_growth_ = 0;
  int64_t clean_in_a_row_ = 0;
  int64_t applied_ = 0;
  std::vector<int64_t> updates_;
};

}  // namespace optbench::reference
