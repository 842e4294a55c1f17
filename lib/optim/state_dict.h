// An optimizer's state in host memory, as state_dict returns it and load_state_dict takes it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/core/hyperparameters.h"
#include "lib/core/shape.h"
#include "lib/optim/loss_scaler.h"

namespace optbench::optim {

// All of an optimizer's state except its arrays: settings, step counts, loss scale and seeds.
struct Progress {
  struct Tensor {
    size_t group = 0;
    std::string formats;
    std::optional<int64_t> step;  // empty: use common_step
  };

  std::vector<ParamGroup> param_groups;
  std::map<std::string, Tensor> tensors;
  // Set if all tensors have taken the same number of steps, and at least one.
  std::optional<int64_t> common_step;
  int64_t applied_steps = 0;               // the schedule's position
  std::optional<ScalerState> grad_scaler;  // set if the loss scale is dynamic
  std::vector<uint64_t> seeds;             // one for each member of a chain
};

// Codes or scales, exactly as they are stored.
struct RawArray {
  std::string dtype;  // as safetensors names it
  Shape shape;
  std::vector<std::byte> bytes;
};

struct StateDict {
  Progress progress;
  std::map<std::string, RawArray> arrays;  // keyed as "exp_avg/NAME", "exp_avg.scales/NAME"
};

// Weights by name, as a model saves them.
struct ModelWeights {
  Shape shape;
  std::vector<float> values;
};

using ModelStateDict = std::map<std::string, ModelWeights>;

}  // namespace optbench::optim
