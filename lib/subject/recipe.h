#pragma once

#include <cstdint>
#include <vector>

#include "lib/core/hyperparameters.h"
#include "lib/core/loss_scaling.h"
#include "lib/core/schedule.h"
#include "lib/step/variants.h"

namespace optbench::subject {

// How a subject first gets its weights. With a reload, it starts from their negatives.
enum class Reload : uint8_t { none, model, state_dict };

// What a live run asks of its subject.
struct Recipe {
  std::vector<ParamGroup> groups;
  double max_norm = 0;
  LossScaling loss_scaling;
  Schedule schedule;
  Variants variants;
  // For each tensor: whether the workload withholds its gradient on one step in three.
  std::vector<bool> intermittent;
  // A withheld gradient is zeros, as after zero_grad(false), instead of none.
  bool keeps_gradients = false;
  Reload reload = Reload::none;
  // Halfway, checkpoint the subject and run a copy beside it.
  bool resumes = false;
  // Keep no copy of the state: make each slice's `before` by running the reference from the start.
  // Time grows with the square of the steps, and no scale may cover more than a block.
  bool low_memory = false;

  bool withholds(int64_t iteration, size_t tensor) const {
    return intermittent[tensor] && (static_cast<size_t>(iteration) + tensor) % 3 == 0;
  }
};

}  // namespace optbench::subject
