#pragma once

#include "lib/reference/update_rules.h"

namespace optbench::reference {

template <class Real>
struct Rule<Algorithm::toy, Real> {
  struct Result {
    PerMoment<Real> moments;
    Real p;
  };

  explicit Rule(const Update& update)
      : gradient(update, false),
        alpha(static_cast<Real>(update.values["alpha"])),
        lr(static_cast<Real>(update.values.lr)) {}

  Result operator()(Real grad, Real p, const PerMoment<Real>& old) const {
    const Real g = gradient(grad, p);
    const PerMoment<Real> m{alpha * old[0] + g, old[1] + g, alpha * old[2], alpha * old[3]};
    return {m, p - lr * (m[0] + m[1] + m[2] * m[3])};
  }

  GradientRule<Real> gradient;
  Real alpha;
  Real lr;
};

}  // namespace optbench::reference
