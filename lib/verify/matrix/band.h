// Where an iteration in bf16 may take one singular value. matrix_test.cpp gives the method.
#pragma once

#include <span>

#include "lib/core/newton_schulz_steps.h"

namespace optbench::verify {

struct SingularValue {
  double value = 0;  // of the matrix after it is divided by its norm
  // For each singular vector: the sum of the squared shares that its distinct bf16 magnitudes have
  // of its squared length. Near 0, the roundings of many entries cancel; at 1, all are the same.
  double left_concentration = 0;
  double right_concentration = 0;
};

double concentration_of(std::span<const float> unit_vector);

struct Band {
  double low;
  double high;
};

// What the iteration makes of the value without any rounding.
double iterated(double value, std::span<const NewtonSchulzStep> steps);

// `factor` is the error of the norm, which all values of a matrix share. `spread` is the error that
// rounding the matrix to bf16 gives even the smallest.
Band band_of(const SingularValue& singular, double factor, double spread,
             std::span<const NewtonSchulzStep> steps);

}  // namespace optbench::verify
