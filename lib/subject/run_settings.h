#pragma once

#include <cstdint>
#include <vector>

#include "lib/core/hyperparameters.h"
#include "lib/core/loss_scaling.h"
#include "lib/core/schedule.h"
#include "lib/step/variants.h"

namespace optbench::subject {

// How a subject gets its weights. With a reload, it starts from their negatives, then loads them.
enum class Reload : uint8_t { none, model, state_dict };

// The training settings that a live run applies to its subject.
struct RunSettings {
  std::vector<ParamGroup> groups;
  double max_norm = 0;
  LossScaling loss_scaling;
  Schedule schedule;
  Variants variants;
  // For each tensor: whether the workload withholds its gradient on one step in three.
  std::vector<bool> intermittent;
  // Treat a withheld gradient as zeros, as after zero_grad(false), instead of as absent.
  bool keeps_gradients = false;
  Reload reload = Reload::none;
  // Halfway, checkpoint the subject and run a copy beside it.
  bool resumes = false;

  bool withholds(int64_t iteration, size_t tensor) const {
    return intermittent[tensor] && (static_cast<size_t>(iteration) + tensor) % 3 == 0;
  }
};

}  // namespace optbench::subject
