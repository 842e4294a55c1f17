// What the reference's rules share. Each rule in rules/ is the definition of its arithmetic, and is
// written for any Real: fp32 fixes the bits, and double stands for the true value. Every constant
// is computed in double, and rounded once.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>

#include "lib/core/matrix_layout.h"
#include "lib/core/rule_spec.h"
#include "lib/reference/tensor_means.h"

namespace optbench::reference {

// By square-and-multiply, from the lowest bit of the exponent.
double integer_power(double base, int64_t exponent);
// From the whole part of the exponent, and a repeated square root for each bit of its fraction.
// Not std::pow, whose last bit depends on the C library.
double real_power(double base, double exponent);

// What one tensor's update needs to know.
struct Update {
  Hyperparameters values;
  int64_t t = 1;
  float gradient_scale = 1;
  bool eps_is_corrected = false;  // so it shares the error of the second moment's correction
  // Set only for a rule that reaches beyond the element: the logical tensor, and its matrices.
  Shape shape = {};
  MatrixLayout matrices = {};
  // For a rule that reaches over the tensor. Its bound needs these means, and `apply` makes its
  // own.
  std::shared_ptr<const TensorMeans> means = nullptr;
  // For one that clips by itself: the norm of all the scaled gradients, and the most elements that
  // one of them has.
  double gradient_norm = std::numeric_limits<double>::quiet_NaN();
  int64_t longest_tensor = 0;
};

// Element i of each moment; zero for one that is not kept.
template <class Real>
PerMoment<Real> element_of(const PerMoment<const float*>& moments, size_t i) {
  PerMoment<Real> values{};
  for (size_t k = 0; k < values.size(); ++k) values[k] = moments[k] == nullptr ? 0 : moments[k][i];
  return values;
}

inline PerMoment<const float*> read_only(const PerMoment<float*>& moments) {
  PerMoment<const float*> arrays{};
  std::ranges::copy(moments, arrays.begin());
  return arrays;
}

// Scales the gradient, and adds any coupled decay. Conditions in a rule are Reals, 0 or 1, because
// a bool would keep GCC from vectorising a loop over the rule.
template <class Real>
struct GradientRule {
  GradientRule(const Update& update, bool is_coupled)
      : s(update.values.maximize ? -update.gradient_scale : update.gradient_scale),
        wd(static_cast<Real>(update.values.weight_decay)),
        coupled(is_coupled) {}

  Real operator()(Real grad, Real p) const {
    const Real scaled = grad * s;
    const Real decayed = scaled + wd * p;
    return coupled > 0 ? decayed : scaled;
  }

  Real s;
  Real wd;
  Real coupled;
};

// A rule is made from an Update. Its operator() takes one element's gradient, weight and moments,
// and gives a struct with the new weight `p`, the new `moments`, and the terms that its bound
// needs. A rule that reaches beyond the element also has a static `apply`, like the one below.
template <Algorithm kAlgorithm, class Real>
struct Rule;

// In place, in fp32, with no rounding to a storage format. Moments that are not kept are empty.
void apply(const Update& update, std::span<const float> grad, std::span<float> weights,
           const PerSlot<std::span<float>>& moments);

// The means, in double, that a rule which reaches over the tensor takes of a whole one.
TensorMeans measure(const Update& update, std::span<const float> grad,
                    std::span<const float> weights, const PerSlot<std::span<const float>>& moments);

}  // namespace optbench::reference
