#include "lib/optim/coefficients.h"

#include <cmath>

namespace optbench::optim {
namespace {

// Not std::pow, whose last bit depends on the C library.
double power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result *= base;
    base *= base;
  }
  return result;
}

float f(double value) { return static_cast<float>(value); }

}  // namespace

kernels::Coefficients coefficients_for(const Hyperparameters& in_force, int64_t step,
                                       uint64_t seed) {
  const Hyperparameters& h = in_force;
  kernels::Coefficients c;
  c.sign = h.maximize ? -1 : 1;
  c.l2 = f(h.weight_decay);
  c.step = static_cast<uint64_t>(step);
  c.seed = seed;
  if (h.algorithm == Algorithm::sgd) {
    c.old_m = f(h.momentum);
    c.new_m = f(1 - h.dampening);
    c.step_size = f(h.lr);
    c.coupled = h.weight_decay != 0;
    c.nesterov = h.nesterov;
    return c;
  }
  const auto correction = [&](double beta) {
    return h.bias_correction ? 1 - power(beta, step) : 1;
  };
  c.old_m = f(h.beta1);
  c.new_m = f(1 - h.beta1);
  c.old_v = f(h.beta2);
  c.new_v = f(1 - h.beta2);
  c.root_correction = f(1 / std::sqrt(correction(h.beta2)));
  c.eps = f(h.eps);
  c.step_size = f(h.lr / correction(h.beta1));
  c.decay = h.decoupled_weight_decay ? f(h.lr * h.weight_decay) : 0;
  c.coupled = !h.decoupled_weight_decay;
  return c;
}

}  // namespace optbench::optim
