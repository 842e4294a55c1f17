#pragma once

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

}  // namespace optbench::kernels
