// How the learning rate and the weight decay change. Positions count applied steps, from 0.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "lib/core/hyperparameters.h"

namespace optbench {

enum class LrStyle : uint8_t {
  constant,
  linear,
  cosine,
  inverse_square_root,
  wsd,
  lambda_linear,
  lambda_cosine
};
enum class WsdStyle : uint8_t { exponential, linear, cosine, minus_sqrt };
enum class WeightDecayStyle : uint8_t { constant, linear, cosine };

// One cycle of a lambda schedule. `start`, `max` and `min` are factors on the learning rate.
struct Cycle {
  int64_t length = 0;
  int64_t warm_up = 0;
  double start = 0;
  double max = 1;
  double min = 1;
};

struct WeightDecayRamp {
  WeightDecayStyle style = WeightDecayStyle::linear;
  double start = 0;
  double end = 0;
  int64_t steps = 0;
};

struct Schedule {
  LrStyle style = LrStyle::constant;
  int64_t warmup_steps = 0;
  double warmup_init = 0;
  int64_t decay_steps = 0;  // the step at which the decay ends, counting the warm-up
  int64_t wsd_steps = 0;    // the length of WSD's final decay
  WsdStyle wsd_style = WsdStyle::exponential;
  std::vector<Cycle> cycles = {};
  std::optional<WeightDecayRamp> weight_decay = std::nullopt;

  bool is_cyclic() const {
    return style == LrStyle::lambda_linear || style == LrStyle::lambda_cosine;
  }
};

// Throws InputError, naming the field.
void validate(const Schedule& schedule);
// Validates the group, and that the schedule's warm-up does not start above the group's lr.
void validate(const ParamGroup& group, const Schedule& schedule);

}  // namespace optbench
