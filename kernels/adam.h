// The Adam update of one element. Each operator is one IEEE fp32 operation, in this order.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/host_device.h"

namespace optbench::kernels {

// One group's constants for one step, each computed in double and rounded once.
struct AdamCoefficients {
  float beta1 = 0;
  float one_minus_beta1 = 0;
  float beta2 = 0;
  float one_minus_beta2 = 0;
  float root_correction = 0;  // 1 / sqrt(1 - beta2^t)
  float eps = 0;
  float step_size = 0;  // lr / (1 - beta1^t)
  float decay = 0;      // lr * weight_decay when decoupled, else 0
  float l2 = 0;         // weight_decay when coupled
  bool coupled = false;
  uint64_t step = 0;  // t; with `seed`, keys stochastic rounding
  uint64_t seed = 0;
};

OPTBENCH_INLINE void adam_update(const AdamCoefficients& c, float g, float& p, float& m, float& v) {
  if (c.coupled) g = g + c.l2 * p;
  m = c.beta1 * m + c.one_minus_beta1 * g;
  v = c.beta2 * v + c.one_minus_beta2 * (g * g);
  const float d = sqrtf(v) * c.root_correction + c.eps;
  p = p - (c.step_size * (m / d) + c.decay * p);
}

}  // namespace optbench::kernels
