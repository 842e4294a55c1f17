#pragma once

#include <cmath>
#include <cstdint>

namespace optbench::kernels {

inline constexpr int kOwnConstants = 6;
inline constexpr int kOwnFlags = 2;

// The constants of one group at one step count, each computed in double and rounded once.
struct Coefficients {
  float sign = 1;  // of the gradient: -1 maximises
  float step_size = 0;
  float decay = 0;  // lr * weight_decay where the decay is decoupled, and otherwise 0
  float l2 = 0;     // weight_decay, for where it is coupled
  // Each rule's kernel names the entries of these two that it uses.
  float own[kOwnConstants] = {};
  bool flags[kOwnFlags] = {};
  bool coupled = false;  // the decay joins the gradient
  uint64_t step = 0;     // t; with `seed`, keys stochastic rounding
  uint64_t seed = 0;
};

// Not std::pow, whose last bit depends on the C library.
inline double power(double base, uint64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result *= base;
    base *= base;
  }
  return result;
}

// The same for any exponent: each bit of its fraction stands for one more square root of the base.
inline double real_power(double base, double exponent) {
  const double size = std::fmin(std::fabs(exponent), 0x1p62);
  double result = power(base, static_cast<uint64_t>(size));
  double bits = size - std::floor(size);
  while (bits > 0 && base != 1) {
    base = std::sqrt(base);
    if (bits >= 0.5) result *= base;
    bits = 2 * bits - std::floor(2 * bits);
  }
  return exponent < 0 ? 1 / result : result;
}

}  // namespace optbench::kernels
