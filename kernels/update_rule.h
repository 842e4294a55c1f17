// The update of one element. Each operator is one IEEE fp32 operation, in this order.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/formats.h"

namespace optbench::kernels {

// The constants of one group at one step count, each computed in double and rounded once.
struct Coefficients {
  float sign = 1;   // of the gradient: -1 maximises
  float old_m = 0;  // beta1, or the momentum
  float new_m = 0;  // 1 - beta1, or 1 - dampening
  float old_v = 0;
  float new_v = 0;
  float root_correction = 0;  // 1 / sqrt(1 - beta2^t)
  float eps = 0;
  float step_size = 0;  // lr / (1 - beta1^t), or lr
  float decay = 0;      // lr * weight_decay when decoupled, else 0
  float l2 = 0;         // weight_decay when coupled
  bool coupled = false;
  bool nesterov = false;
  uint64_t step = 0;  // t; with `seed`, keys stochastic rounding
  uint64_t seed = 0;
};

// `g` is scaled and signed. States that the formats lack are left alone.
OPTBENCH_INLINE void update_element(const Formats& f, const Coefficients& c, float g, float& p,
                                    float& m, float& v, float& v_max) {
  if (c.coupled) g = g + c.l2 * p;
  if (!is_adam(f)) {
    if (f.exp_avg != Codec::none) {
      m = c.step == 1 ? g : c.old_m * m + c.new_m * g;
      g = c.nesterov ? g + c.old_m * m : m;
    }
    p = p - c.step_size * g;
    return;
  }
  m = c.old_m * m + c.new_m * g;
  v = c.old_v * v + c.new_v * (g * g);
  if (f.amsgrad && (v > v_max || v != v)) v_max = v;
  const float d = sqrtf(f.amsgrad ? v_max : v) * c.root_correction + c.eps;
  p = p - (c.step_size * (m / d) + c.decay * p);
}

}  // namespace optbench::kernels
