// Adam as docs/formats.md writes it: in fp32, which fixes the bits, and in double, which stands
// for the true value.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "lib/core/hyperparameters.h"

namespace optbench::reference {

// By square-and-multiply, from the lowest bit of the exponent.
double integer_power(double base, int64_t exponent);

template <class Real>
class Adam {
 public:
  struct Result {
    Real g;  // scaled, and with coupled decay added
    Real m;
    Real v;
    Real root;  // sqrt(v)
    Real d;
    Real ratio;  // m / d
    Real p;
  };

  // Every constant is computed in double, and rounded once.
  Adam(const Hyperparameters& h, int64_t t, float gradient_scale)
      : s(gradient_scale),
        coupling(h.decoupled_weight_decay ? 0 : 1),
        wd(static_cast<Real>(h.weight_decay)),
        k(static_cast<Real>(coupled() ? 0 : h.lr * h.weight_decay)),
        b1(static_cast<Real>(h.beta1)),
        w1(static_cast<Real>(1 - h.beta1)),
        b2(static_cast<Real>(h.beta2)),
        w2(static_cast<Real>(1 - h.beta2)),
        c(static_cast<Real>(1 / std::sqrt(1 - integer_power(h.beta2, t)))),
        eps(static_cast<Real>(h.eps)),
        a(static_cast<Real>(h.lr / (1 - integer_power(h.beta1, t)))) {}

  Result operator()(Real grad, Real p, Real m, Real v) const {
    Result next{};
    const Real scaled = grad * s;
    const Real decayed = scaled + wd * p;
    next.g = coupled() ? decayed : scaled;
    next.m = b1 * m + w1 * next.g;
    next.v = b2 * v + w2 * (next.g * next.g);
    next.root = std::sqrt(next.v);
    next.d = next.root * c + eps;
    next.ratio = next.m / next.d;
    next.p = p - (a * next.ratio + k * p);
    return next;
  }

  bool coupled() const { return coupling > 0; }

  Real s;
  Real coupling;  // not a bool, which would keep GCC from vectorising a loop over this
  Real wd;
  Real k;
  Real b1;
  Real w1;
  Real b2;
  Real w2;
  Real c;
  Real eps;
  Real a;
};

// In place, with no rounding to a storage format.
void apply(const Adam<float>& adam, std::span<const float> grad, std::span<float> p,
           std::span<float> m, std::span<float> v);

}  // namespace optbench::reference
