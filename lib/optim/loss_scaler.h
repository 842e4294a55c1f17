#pragma once

#include <algorithm>
#include <cstdint>

#include "lib/core/loss_scaling.h"

namespace optbench::optim {

// The state of a dynamic loss scale, under Megatron's field names.
struct ScalerState {
  double scale = 1;
  int64_t growth_tracker = 0;
  int64_t hysteresis_tracker = 0;

  bool operator==(const ScalerState&) const = default;
};

inline ScalerState initial_scaler_state(const LossScaling& scaling) {
  return {scaling.scale, 0, scaling.hysteresis};
}

// Only growth refills the hysteresis: once it is spent, every overflow halves the scale.
inline void update_scaler(const LossScaling& scaling, bool overflowed, ScalerState& state) {
  if (!scaling.dynamic) return;
  if (overflowed) {
    state.growth_tracker = 0;
    if (--state.hysteresis_tracker <= 0) state.scale = std::max(state.scale / 2, scaling.min_scale);
  } else if (++state.growth_tracker >= scaling.window) {
    state = {std::min(state.scale * 2, kMaxLossScale), 0, scaling.hysteresis};
  }
}

}  // namespace optbench::optim
