#pragma once

#include "lib/reference/update_rules.h"

namespace optbench::reference {

template <class Real>
struct Rule<Algorithm::sgd, Real> {
  struct Result {
    Real g;                   // scaled, and with the decay added
    PerMoment<Real> moments;  // the momentum buffer
    Real direction;
    Real p;
  };

  explicit Rule(const Update& update)
      : gradient(update, update.values.weight_decay != 0),
        remembers(update.t > 1 && update.values.momentum != 0),
        nesterov(update.values.nesterov),
        mu(static_cast<Real>(update.values.momentum)),
        w(static_cast<Real>(1 - update.values.dampening)),
        lr(static_cast<Real>(update.values.lr)) {}

  Result operator()(Real grad, Real p, const PerMoment<Real>& old) const {
    const Real g = gradient(grad, p);
    const Real averaged = mu * old[0] + w * g;
    const Real buffer = remembers > 0 ? averaged : g;
    const Real ahead = g + mu * buffer;
    const Real direction = nesterov > 0 ? ahead : buffer;
    return {g, {buffer}, direction, p - lr * direction};
  }

  GradientRule<Real> gradient;
  Real remembers;
  Real nesterov;
  Real mu;
  Real w;
  Real lr;
};

}  // namespace optbench::reference
