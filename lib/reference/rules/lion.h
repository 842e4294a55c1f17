#pragma once

#include "lib/reference/update_rules.h"

namespace optbench::reference {

template <class Real>
struct Rule<Algorithm::lion, Real> {
  struct Result {
    Real g;                   // scaled
    PerMoment<Real> moments;  // m
    Real blend;               // of the old m and g, whose sign is the direction
    Real sign;                // 0 for a zero, and NaN for a NaN
    Real p;
  };

  explicit Rule(const Update& update)
      : gradient(update, false),
        b1(static_cast<Real>(update.values.beta1)),
        w1(static_cast<Real>(1 - update.values.beta1)),
        b2(static_cast<Real>(update.values.beta2)),
        w2(static_cast<Real>(1 - update.values.beta2)),
        lr(static_cast<Real>(update.values.lr)),
        k(static_cast<Real>(update.values.lr * update.values.weight_decay)) {}

  Result operator()(Real grad, Real p, const PerMoment<Real>& old) const {
    const Real g = gradient(grad, p);
    const Real blend = b1 * old[0] + w1 * g;
    const Real sign = std::fabs(blend) > 0 ? std::copysign(Real{1}, blend) : blend;
    return {g, {b2 * old[0] + w2 * g}, blend, sign, moved(p, sign)};
  }

  Real moved(Real p, Real sign) const { return p - (lr * sign + k * p); }

  GradientRule<Real> gradient;
  Real b1;
  Real w1;
  Real b2;
  Real w2;
  Real lr;
  Real k;
};

}  // namespace optbench::reference
